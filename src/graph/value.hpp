// A tensor of a running net: its shape, its layout in memory, and what the planner knows of it.
#pragma once

#include <functional>

#include "../base/shape.hpp"
#include "../device/device.hpp"
#include "../device/launch.hpp"

namespace marvin {

struct Layer;
struct Parameter;
struct Source;

enum class Layout : std::uint8_t {
  Dense,   // Channel-first, as in files.
  Packed,  // Channels-last StorageT, the channels padded with zeros to whole packs.
  Any,     // Only as a layer's wish.
};

struct Format {
  Shape shape;
  Element element = kStorage;
  Layout layout = Layout::Dense;
  Index pitch = 0;        // Packed: the channels with their padding.
  Index spare_items = 0;  // Zero filters that pad the output channels of a convolution.

  static Format dense(Shape shape, Element element = kStorage) { return {std::move(shape), element}; }
  static Format packed(const Shape& shape, Element element = kStorage) {
    return {shape, element, Layout::Packed, round_up(shape.channels(), kLanes)};
  }
  // Room for `count` of any plain type, for a kernel to take as a pointer.
  template <class T>
  static Format array(Index count) {
    return dense({count, sizeof(T)}, Element::UInt8);
  }

  bool is_packed() const { return layout == Layout::Packed; }
  Index stored_channels() const { return is_packed() ? pitch : shape.channels(); }
  Index stored_item_size() const { return stored_channels() * shape.positions(); }
  Index stored_count() const { return (shape.items() + spare_items) * stored_item_size(); }
  Index bytes() const { return stored_count() * about(element).size; }

  Strides strides() const {
    return is_packed() ? Strides{stored_item_size(), 1, pitch} : Strides{stored_item_size(), shape.positions(), 1};
  }

  // Of a packed tensor: a row per position, a column per pack.
  Grid packs() const { return {shape.items() * shape.positions(), pitch / kLanes}; }
};

// The cells of the net's input that one position of a response depends on, per spatial axis.
struct Field {
  double size = 1;
  double gap = 1;
  double offset = 0;
};

// Makes `field` cover `other` too. Where their positions do not step alike, no one extent describes both.
inline void widen_field(std::vector<Field>& field, const std::vector<Field>& other) {
  const auto step_alike = [](const Field& a, const Field& b) { return a.gap == b.gap; };
  if (!std::equal(field.begin(), field.end(), other.begin(), other.end(), step_alike)) field.clear();
  for (std::size_t axis = 0; axis < field.size(); ++axis) {
    Field& own = field[axis];
    const double end = greater(own.offset + own.size, other[axis].offset + other[axis].size);
    own.offset = lesser(own.offset, other[axis].offset);
    own.size = end - own.offset;
  }
}

struct Value : Format {
  std::string name;

  // Its place in the graph.
  Layer* producer = nullptr;
  std::vector<Layer*> consumers{};
  Parameter* parameter = nullptr;
  const Source* source = nullptr;  // The data layer whose items its rows stand for.
  std::vector<Field> field{};      // Empty where no such extent exists.
  bool constant = false;           // It changes only when weights are loaded.
  bool rectified = false;          // It ends in a fused ReLU, whose gradient its consumers may apply.
  Value* bias = nullptr;           // What its producer added to every row, whose gradient its consumer may sum.

  bool needs_gradient = false;
  Value* gradient = nullptr;

  // Of a gradient, while backward steps are made.
  bool is_gradient = false;
  bool begun = false;  // Further writers add to it.
  bool gated = false;  // It is already zero wherever the rectified value is.

  // Its memory is part of another value, or its own if it is lasting, or else part of the arena.
  Value* base = nullptr;
  Index offset = 0;
  bool lasting = false;
  std::function<void(const Device&, Value&)> initialise{};  // Otherwise it starts as zeros.
  Memory memory{};
  char* start = nullptr;

  Value(Format format = {}, std::string label = "") : Format(std::move(format)), name(std::move(label)) {}

  void set(const Format& format) { static_cast<Format&>(*this) = format; }
  Value& root() { return base ? base->root() : *this; }
  char* address() const { return base ? base->address() + offset : start; }

  template <class T>
  T* data() const {
    return reinterpret_cast<T*>(address());
  }

  In in() const { return {address(), strides(), element != kStorage}; }
  Out out() const { return {address(), strides(), element != kStorage}; }

  void allocate(const Device& device) {
    if (!lasting || start) return;
    memory = device.allocate(bytes());
    start = memory.get();
    if (initialise) std::exchange(initialise, nullptr)(device, *this);
  }
};

// For small values that the host reads or sets whole.
template <class T>
T fetch(const Device& device, const Value& value) {
  T content;
  device.copy(&content, value.address(), sizeof content);
  return content;
}

template <class T>
void send(const Device& device, const Value& value, const T& content) {
  device.copy(value.address(), &content, sizeof content);
}

}  // namespace marvin

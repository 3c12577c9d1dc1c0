// Copying a block of a tensor, its axes in any order, into a tensor of its own. Either may have any layout.
#pragma once

#include "steps.hpp"

namespace marvin {

// How far apart neighbours along each axis are in memory.
inline Shape axis_strides(const Format& format) {
  const Strides strides = format.strides();
  Shape result{strides.item, strides.channel};
  for (int axis = 2; axis < format.shape.rank(); ++axis) {
    result.push_back(strides.position * format.shape.from(axis + 1).count());
  }
  return result;
}

// The cells of its grid are the numbers of the part, in the order of memory. It finds each one in the whole.
struct StridedCopy {
  static constexpr Index kPadding = -1;

  Grid grid{};
  Index origin = 0;
  Index item_stride = 0;

  // The other axes that rows run over, innermost first.
  int axes = 0;
  Divisor size[kMaxRank];
  Index stride[kMaxRank] = {};

  // The channels of a packed part are the columns.
  Index channels = 1;
  Index channel_stride = 0;

  StridedCopy() = default;

  // The part begins at `start`, and its axis i is axis order[i] of the whole. They default to zeros and 0, 1, 2...
  StridedCopy(const Format& whole, const Format& part, const Shape& start = {}, const Shape& order = {}) {
    const Shape strides = axis_strides(whole);
    origin = std::inner_product(start.begin(), start.end(), strides.begin(), Index{0});
    const auto stride_of = [&](int axis) { return strides[order.empty() ? axis : order[axis]]; };
    item_stride = stride_of(0);
    for (int axis = part.shape.rank() - 1; axis > (part.is_packed() ? 1 : 0); --axis, ++axes) {
      size[axes] = part.shape[axis];
      stride[axes] = stride_of(axis);
    }
    if (part.is_packed()) channels = part.shape.channels(), channel_stride = stride_of(1);
    const Index columns = part.is_packed() ? part.pitch : 1;
    grid = {part.stored_count() / columns, columns};
  }

  // `shifts`, where given, moves the block of each item by its own offset.
  MARVIN_HOST_DEVICE Index in_whole(Cell cell, const Index* shifts) const {
    if (cell.column >= channels) return kPadding;
    Index offset = origin + cell.column * channel_stride;
    Index rest = cell.row;
    for (int axis = 0; axis < axes; ++axis) {
      const auto [outer, coordinate] = size[axis].divide(rest);
      offset += coordinate * stride[axis];
      rest = outer;
    }
    return offset + rest * item_stride + (shifts ? shifts[rest] : 0);
  }

  static MARVIN_HOST_DEVICE void take(Cell cell, const StridedCopy& self, const Index* shifts, In whole, Out part) {
    const Index at = self.in_whole(cell, shifts);
    part.put(cell, at == kPadding ? 0 : whole[at]);
  }

  // No two cells share a place in the whole, so they can scatter.
  static MARVIN_HOST_DEVICE void give(Cell cell, const StridedCopy& self, const Index* shifts, In part, Out whole) {
    const Index at = self.in_whole(cell, shifts);
    if (at != kPadding) whole.put(at, part[cell]);
  }
};

// A layer each of whose outputs is such a block of its first input.
struct StridedLayer : Layer {
  Value* shifts = nullptr;

  virtual StridedCopy copy(std::size_t output) const = 0;

  Layout wants(std::size_t i) const override { return i == 0 ? Layout::Any : Layout::Dense; }

  // For a block whose axes keep their order. It keeps the input's layout and element type too.
  void connect_block(Value& block, const Shape& shape, const Shape& start) const {
    block.set(in[0]->is_packed() ? Format::packed(shape) : Format::dense(shape, in[0]->element));
    for (std::size_t axis = 0; axis < block.field.size(); ++axis) {
      block.field[axis].offset += static_cast<double>(start[axis + 2]) * block.field[axis].gap;
    }
  }

  void forward(Steps& steps) override {
    for (std::size_t i = 0; i < out.size(); ++i) {
      steps.each<StridedCopy::take>(copy(i).grid, copy(i), shifts, in[0], out[i]);
    }
  }

  void backward(Steps& steps) override {
    Value* dx = steps.begun_gradient(in[0]);
    for (std::size_t i = 0; i < out.size(); ++i) {
      if (dx && out[i]->gradient) steps.each<StridedCopy::give>(copy(i).grid, copy(i), shifts, out[i]->gradient, dx);
    }
  }
};

}  // namespace marvin

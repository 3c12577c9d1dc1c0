// The layers that the planner adds: conversions between layouts, and copies of responses that are kept.
#pragma once

#include "range_check.hpp"

namespace marvin {

// Turns a dense value into a packed one or the reverse. Each direction is the other's gradient.
struct Convert : Layer {
  Format target;  // It may have another shape with the same elements.

  explicit Convert(Format format) : target(std::move(format)) {}

  // A thread takes one pack. Neighbours take neighbouring positions, which suits the dense side.
  struct Place {
    Divisor packs;
    Index channels;
    Index positions;

    struct Found {
      Index pack;
      Index dense;
      Index lanes;
    };

    MARVIN_HOST_DEVICE Found operator()(Cell cell) const {
      const auto [item, column] = packs.divide(cell.row);
      return {(item * positions + cell.column) * packs + column,
              (item * channels + column * kLanes) * positions + cell.column, channels - column * kLanes};
    }
  };

  static MARVIN_HOST_DEVICE void pack(Cell cell, const Place& place, In dense, PackOut packed) {
    const auto at = place(cell);
    Pack values;
    MARVIN_EACH_LANE(lane) values[lane] = lane < at.lanes ? dense[at.dense + lane * place.positions] : 0;
    packed.put(at.pack, values);
  }

  static MARVIN_HOST_DEVICE void unpack(Cell cell, const Place& place, PackIn packed, Out dense) {
    const auto at = place(cell);
    const Pack values = packed[at.pack];
    MARVIN_EACH_LANE(lane) {
      if (lane < at.lanes) dense.put(at.dense + lane * place.positions, values[lane]);
    }
  }

  static MARVIN_HOST_DEVICE void copy(Index i, In from, Out to) { to.put(i, from[i]); }

  // Any pair of layouts but packed to packed.
  static void move(Steps& steps, Value* from, Value* to) {
    if (!from->is_packed() && !to->is_packed()) return steps.each<copy>({from->shape.count()}, from, to);
    const Value& packed = from->is_packed() ? *from : *to;
    const Place place{packed.pitch / kLanes, packed.shape.channels(), packed.shape.positions()};
    const Grid grid{packed.shape.items() * place.packs, place.positions};
    if (to->is_packed()) return steps.each<pack>(grid, place, from, to);
    steps.each<unpack>(grid, place, from, to);
  }

  Layout wants(std::size_t /*i*/) const override { return Layout::Any; }
  bool narrows_input() const override { return target.is_packed(); }
  void connect(Graph& /*graph*/) override { out[0]->set(target); }
  void forward(Steps& steps) override { move(steps, in[0], out[0]); }
  void backward(Steps& steps) override { move(steps, steps.gradient(out[0]), steps.gradient(in[0])); }
};

inline Value* Graph::in_layout(Value* value, Layout layout, const Layer& user) {
  if (!value || layout == Layout::Any || layout == value->layout) return value;
  Value*& converted = converted_[value];
  const Format format = layout == Layout::Packed ? Format::packed(value->shape) : Format::dense(value->shape);
  if (!converted) converted = derive(user, {value}, Convert(format));
  return converted;
}

// As one more reader of a response, it is all that stops rewrites from fusing that response away.
struct Keep : Layer {
  Value* copy;
  bool checks;

  Keep(Value* target, bool must_be_finite) : copy(target), checks(must_be_finite) {}

  Layout wants(std::size_t /*i*/) const override { return Layout::Any; }

  // A response that already has the copy's form is simply made there.
  void forward(Steps& steps) override {
    Value& response = *in[0];
    const bool moves = steps.fuses() && !checks && !response.is_packed() && response.element == copy->element &&
                       !response.lasting && !response.base;
    moves ? void(response.base = copy) : Convert::move(steps, in[0], copy);
    if (!checks) return;
    RangeCheck::add(steps, copy, in[0]->source, kInfinity,
                    text("response ", quote(in[0]->name), " holds {}, which is not a finite number"));
  }
};

}  // namespace marvin

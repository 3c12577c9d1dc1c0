// Concat: joins its inputs along the channels.
#pragma once

#include "../steps/convert.hpp"
#include "epilogue.hpp"

namespace marvin {

struct Concat : Layer {
  static constexpr int kAtOnce = 4;

  Layout wants(std::size_t /*i*/) const override { return Layout::Any; }
  bool narrows_input() const override { return out[0]->element == kStorage; }

  void connect(Graph& graph) override {
    Index channels = 0;
    bool whole_packs = true;
    bool exact = true;
    for (const Value* input : in) {
      if (input->shape.with(1, 0) != in[0]->shape.with(1, 0)) {
        fail(quote(in[0]->name), " is ", in[0]->shape, " and ", quote(input->name), " is ", input->shape,
             "; they may differ only in axis 1");
      }
      whole_packs &= channels % kLanes == 0;
      channels += input->shape.channels();
      exact &= !input->is_packed() && input->element == kCompute;
      widen_field(out[0]->field, input->field);
    }
    const Shape shape = in[0]->shape.with(1, channels);
    out[0]->set(whole_packs && !exact ? Format::packed(shape) : Format::dense(shape, exact ? kCompute : kStorage));
    for (Value*& input : in) input = graph.in_layout(input, out[0]->layout, *this);
  }

  // The columns of the output at which up to kAtOnce inputs start, and at which the last of them ends.
  struct Bounds {
    Index at[kAtOnce + 1];
    Index packs;
  };

  static MARVIN_HOST_DEVICE void join_packs(Cell cell, const Bounds& bounds, PackIn a, PackIn b, PackIn c, PackIn d,
                                            PackOut y) {
    const Index column = bounds.at[0] + cell.column;
    const int which = (column >= bounds.at[1]) + (column >= bounds.at[2]) + (column >= bounds.at[3]);
    const PackIn x{which == 0 ? a.data : which == 1 ? b.data : which == 2 ? c.data : d.data};
    y.put(cell.row * bounds.packs + column,
          x[cell.row * (bounds.at[which + 1] - bounds.at[which]) + column - bounds.at[which]]);
  }

  static MARVIN_HOST_DEVICE Pack split_packs(Cell cell, Index first, Index packs, PackIn dy, PackIn gate, PackOut dx) {
    Pack values = dy[cell.row * packs + first + cell.column];
    if (gate) values = gated_by(gate[cell], values);
    dx.put(cell, values);
    return values;
  }

  static MARVIN_HOST_DEVICE void join(Cell cell, Index first, In x, Out y) {
    y.put(cell.row * y.strides.item + first + cell.column, x[cell]);
  }
  static MARVIN_HOST_DEVICE void split(Cell cell, Index first, In dy, Out dx) {
    dx.put(cell, dy[cell.row * dy.strides.item + first + cell.column]);
  }

  Grid grid_of(const Value* input) const {
    return out[0]->is_packed() ? input->packs() : Grid{input->shape.items(), input->shape.item_size()};
  }

  void forward(Steps& steps) override {
    Index first = 0;
    for (std::size_t i = 0; i < in.size() && !out[0]->is_packed(); first += grid_of(in[i++]).columns)
      steps.each<join>(grid_of(in[i]), first, in[i], out[0]);
    for (std::size_t i = 0; i < in.size() && out[0]->is_packed(); i += kAtOnce) {
      std::array<Value*, kAtOnce> parts{};
      Bounds bounds{{first}, out[0]->packs().columns};
      for (std::size_t j = 0; j < kAtOnce; ++j) {
        if (i + j < in.size()) parts[j] = in[i + j], first += parts[j]->packs().columns;
        bounds.at[j + 1] = first;
      }
      steps.each<join_packs>({out[0]->packs().rows, first - bounds.at[0]}, bounds, parts[0], parts[1], parts[2],
                             parts[3], out[0]);
    }
  }

  // The same pass applies the gradient of the input's ReLU, and sums that of its bias.
  static void split_off(Steps& steps, Value* input, Index first, Value* dy) {
    Value* dx = steps.gradient(input);
    Value* gate = input->rectified ? input : nullptr;
    Value* bias = bias_gradient_behind(steps, input);
    const Index packs = dy->packs().columns;
    steps.gating(dx, [&] {
      if (!bias) return steps.each<split_packs>(dx->packs(), first, packs, dy, gate, dx);
      steps.sums(dx->packs(), steps.bind<split_packs>(first, packs, dy, gate, dx), steps.bind<store_total>(bias));
    });
  }

  void backward(Steps& steps) override {
    Value* dy = steps.gradient(out[0]);
    Index first = 0;
    for (Value* input : in) {
      if (input->needs_gradient && out[0]->is_packed()) {
        split_off(steps, input, first, dy);
      } else if (input->needs_gradient) {
        steps.each<split>(grid_of(input), first, dy, steps.gradient(input));
      }
      first += grid_of(input).columns;
    }
  }
};

inline const Register<Concat> kConcat{
    "Concat", {.doc = "Joins its inputs along axis 1.", .min_inputs = 2, .max_inputs = LayerType::kAny}};

}  // namespace marvin

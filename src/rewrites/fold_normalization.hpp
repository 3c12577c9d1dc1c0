// In testing, a BatchNormalization with running statistics becomes part of the weights and bias before it.
#pragma once

#include "../layers/batch_normalization.hpp"
#include "fuse_epilogue.hpp"

namespace marvin {

// Takes the layer's forms, then its weight or its bias, which may be absent.
struct Fold : Layer {
  using Form = BatchNormalization::Form;

  Format target;
  bool is_bias;

  Fold(Format format, bool bias) : target(std::move(format)), is_bias(bias) {}

  static MARVIN_HOST_DEVICE void fold(Cell cell, const Form* forms, bool is_bias, In from, Out to) {
    const Form& form = forms[cell.row / kLanes];
    const auto of_filter = [&](const StoredPack<ComputeT>& pack) {
      return load_unaligned<ComputeT>(&pack, cell.row % kLanes);
    };
    to.put(cell, (from ? from[cell] : 0) * of_filter(form.scale) + (is_bias ? of_filter(form.shift) : 0));
  }

  Layout wants(std::size_t /*i*/) const override { return Layout::Any; }
  bool rearranges_weights() const override { return true; }
  void connect(Graph& /*graph*/) override { out[0]->set(target); }

  void forward(Steps& steps) override {
    const Index filters = in[0]->shape.items() * kLanes;
    steps.each<fold>({filters, target.stored_count() / filters}, in[0], is_bias, in[1], out[0]);
  }
};

struct RunningForms : Layer {
  ComputeT epsilon;

  explicit RunningForms(ComputeT added) : epsilon(added) {}

  Layout wants(std::size_t /*i*/) const override { return Layout::Any; }
  bool rearranges_weights() const override { return true; }
  void connect(Graph& /*graph*/) override { out[0]->set(Format::array<Fold::Form>(in[0]->packs().count())); }

  void forward(Steps& steps) override {
    steps.each<BatchNormalization::form_of_running>({in[0]->packs().count()}, epsilon, in[0], in[1], in[2], in[3],
                                                    out[0]);
  }
};

inline void fold_normalization(Graph& graph) {
  using Norm = BatchNormalization;
  graph.rewrite_each<Linear>([&](Linear& linear) {
    Norm* norm = sole_consumer<Norm>(linear.out[0]);
    if (graph.trains() || !norm || !norm->uses_running || linear.transposed ||
        norm->grid.columns != linear.out[0]->packs().columns)
      return;
    Value* forms = graph.derive(
        linear, {norm->in[Norm::kWeight], norm->in[Norm::kBias], norm->in[Norm::kMean], norm->in[Norm::kVariance]},
        RunningForms(norm->epsilon));
    Value*& weight = linear.in[Linear::kWeight];
    Value*& bias = linear.in[Linear::kBias];
    weight = graph.derive(linear, {forms, weight}, Fold(*weight, false));
    bias = graph.derive(linear, {forms, bias}, Fold(Format::packed({1, linear.num_output}), true));
    bypass(*norm, linear.out[0]);
  });
}

}  // namespace marvin

// What Convolution, Deconvolution and InnerProduct share: one product, a bias, and whatever rewrites fuse into it.
#pragma once

#include "../steps/convolve.hpp"
#include "epilogue.hpp"

namespace marvin {

struct Linear : LayerWithEpilogue {
  Index num_output = 0;
  bool bias_term = true;
  ParameterSettings weight_settings;
  ParameterSettings bias_settings{.filler = ParameterSettings::Filler::Constant, .lr_mult = 2};

  Geometry geometry;
  bool transposed = false;  // The layer's input is the geometry's y.
  double useful_flops = 0;  // Without padding.

  void describe(Attributes& attributes) override {
    attributes.add("num_output", num_output, {.doc = "Output channels.", .min = 1, .max = kMaxAxis, .required = "4"});
    attributes.add("bias_term", bias_term, {.doc = "Whether a bias is added."});
    weight_settings.describe(attributes, "weight");
    bias_settings.describe(attributes, "bias");
  }

  double flops() const override { return useful_flops; }

  // Filters come in whole packs, as the channels that they make do.
  static Format filters(const Shape& shape) {
    Format format = Format::packed(shape);
    format.spare_items = round_up(shape.items(), kLanes) - shape.items();
    return format;
  }

  void declare(Graph& graph, const Format& weight, const Shape& weight_in_file, const Shape& bias_in_file) {
    in.resize(kAddend + 1);
    in[kWeight] = graph.parameter(*this, {"weight", weight, weight_settings, weight_in_file});
    if (bias_term)
      in[kBias] = graph.parameter(*this, {"bias", Format::packed({1, num_output}), bias_settings, bias_in_file});
    useful_flops = 2 * static_cast<double>(geometry.out_rows()) * static_cast<double>(weight_in_file.count());
  }

  OperandValues operands(Value* input, Value* weight, Value* output) const {
    return transposed ? OperandValues{output, weight, input} : OperandValues{input, weight, output};
  }

  void forward(Steps& steps) override {
    OperandValues values = operands(in[kData], in[kWeight], out[0]);
    values.bias = out[0]->bias = in[kBias];
    values.addend = in[kAddend];
    convolve(steps, transposed ? Unknown::Input : Unknown::Output, geometry, values, rectifier);
  }

  // Applies the ReLU's gradient in place, where `gate` is given, and passes the result on to an addend and a bias.
  static MARVIN_HOST_DEVICE Pack prepare(Cell cell, PackIn dy, PackIn gate, StorageT* gated, PackOut addend) {
    Pack values = dy[cell];
    if (gate) store_pack(gated, cell, values = gated_by(gate[cell], values));
    if (addend) addend.put(cell, values);
    return values;
  }

  static MARVIN_HOST_DEVICE Pack read(Cell cell, PackIn dy) { return dy[cell]; }

  void backward(Steps& steps) override {
    Value* dy = steps.gradient(out[0]);
    Value* gate = rectifier != Rectifier::None && !dy->gated ? out[0] : nullptr;
    Value* gated = gate ? dy : nullptr;
    Value* addend = steps.hand_gradient_on(dy, in[kAddend]) ? nullptr : steps.gradient(in[kAddend]);
    Value* bias = steps.gradient(in[kBias]);
    const bool sums_bias = bias && !bias->begun;
    if (gate && sums_bias) {
      steps.sums(dy->packs(), steps.bind<prepare>(dy, gate, gated, addend), steps.bind<store_total>(bias));
    } else {
      if (gate || addend) steps.each<prepare>(dy->packs(), dy, gate, gated, addend);
      if (sums_bias) steps.sums<4>(dy->packs(), steps.bind<read>(dy), steps.bind<store_total>(bias));
    }

    if (Value* dx = steps.gradient(in[kData])) {
      steps.begin(this, "input gradient");
      OperandValues values = operands(dx, in[kWeight], dy);
      // The first consumer is the last to add to the gradient, so it can gate the whole sum.
      const bool gates_cheaply = geometry.groups == 1 && (transposed || geometry.window.has_unit_stride());
      if (in[kData]->rectified && in[kData]->consumers.back() == this && gates_cheaply) values.gate = in[kData];
      convolve(steps, transposed ? Unknown::Output : Unknown::Input, geometry, values);
    }
    if (Value* dw = steps.gradient(in[kWeight])) {
      steps.begin(this, "weight gradient");
      convolve(steps, Unknown::Filter, geometry, operands(in[kData], dw, dy));
    }
  }
};

}  // namespace marvin

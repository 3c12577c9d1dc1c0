// Reshape: the same numbers in the same order, under another shape.
#pragma once

#include "../steps/convert.hpp"

namespace marvin {

struct Reshape : Layer {
  static constexpr Index kInferred = -1;

  Shape shape;

  void describe(Attributes& attributes) override {
    attributes.add("shape", shape,
                   {.doc = "Every axis, the batch included. 0 copies the input's size; one -1 takes what is left.",
                    .min = kInferred,
                    .max = kMaxAxis,
                    .required = "[0, -1, 1, 1]"});
  }

  Layout wants(std::size_t /*i*/) const override { return Layout::Any; }

  Shape resolved(const Shape& input) const {
    if (std::count(shape.begin(), shape.end(), kInferred) > 1) fail("\"shape\" ", shape, " has more than one -1");
    Shape sizes = shape;
    for (int axis = 0; axis < shape.rank(); ++axis) {
      if (shape[axis] == 0 && axis >= input.rank()) {
        fail("\"shape\" ", shape, " copies axis ", axis, ", which the input ", input, " does not have");
      }
      sizes[axis] = shape[axis] == 0 ? input[axis] : std::abs(shape[axis]);
    }
    sizes.check_limits();
    const auto inferred = std::find(shape.begin(), shape.end(), kInferred);
    if (inferred != shape.end()) sizes[inferred - shape.begin()] = input.count() / sizes.count();
    if (sizes.count() != input.count()) {
      fail("\"shape\" ", shape, " does not fit the ", input.count(), " elements of the input ", input);
    }
    return sizes;
  }

  void connect(Graph& /*graph*/) override {
    out[0]->set(Format::dense(resolved(in[0]->shape), in[0]->element));
    if (out[0]->shape != in[0]->shape) out[0]->field.clear();
  }

  void forward(Steps& steps) override { Convert::move(steps, in[0], out[0]); }
  void backward(Steps& steps) override { Convert::move(steps, steps.gradient(out[0]), steps.gradient(in[0])); }
};

inline const Register<Reshape> kReshape{"Reshape", {.doc = "Changes the shape, and keeps the order of the numbers."}};

}  // namespace marvin

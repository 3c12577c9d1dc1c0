// Permute: puts the axes in another order.
#pragma once

#include "../steps/strided.hpp"

namespace marvin {

struct Permute : StridedLayer {
  Shape order;

  void describe(Attributes& attributes) override {
    attributes.add("order", order,
                   {.doc = "For each axis of the output, the input's axis. 0 is the batch.",
                    .min = 0,
                    .required = "[0, 2, 3, 1]"});
  }

  void connect(Graph& /*graph*/) override {
    const Shape& input = in[0]->shape;
    Shape unchanged = input;
    std::iota(unchanged.begin(), unchanged.end(), 0);
    if (!std::is_permutation(order.begin(), order.end(), unchanged.begin(), unchanged.end())) {
      fail("\"order\" is ", order, "; for the input ", input, " it must hold each of 0..", input.rank() - 1, " once");
    }
    Shape shape;
    for (const Index axis : order) shape.push_back(input[axis]);
    out[0]->set(Format::dense(shape, in[0]->element));
    if (order != unchanged) out[0]->field.clear();
    if (order[0] != 0) out[0]->source = nullptr;
  }

  StridedCopy copy(std::size_t /*output*/) const override { return {*in[0], *out[0], {}, order}; }
};

inline const Register<Permute> kPermute{"Permute", {.doc = "Puts the axes in another order."}};

}  // namespace marvin

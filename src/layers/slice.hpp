// Slice: cuts one input into consecutive parts.
#pragma once

#include "../steps/strided.hpp"

namespace marvin {

struct Slice : StridedLayer {
  int axis = 1;
  Shape sizes;
  std::vector<Shape> starts;

  void describe(Attributes& attributes) override {
    attributes.add("axis", axis, {.doc = "The axis to cut: 0 is the batch, 1 the channels.", .min = 0});
    attributes.add("sizes", sizes,
                   {.doc = "Each output's size along it. Equal parts by default.", .min = 1, .max = kMaxAxis});
  }

  void connect(Graph& /*graph*/) override {
    const Shape& input = in[0]->shape;
    const Index parts = std::ssize(out);
    if (axis >= input.rank()) fail("\"axis\" is ", axis, ", but the input ", input, " has ", input.rank(), " axes");
    if (sizes.empty() && input[axis] % parts != 0) {
      fail("axis ", axis, " of the input ", input, " has no ", parts, " equal parts; give \"sizes\"");
    }
    if (sizes.empty()) sizes.assign(parts, input[axis] / parts);
    if (sizes.rank() != parts) fail("\"sizes\" is ", sizes, ", but it has ", parts, " outputs");
    if (std::accumulate(sizes.begin(), sizes.end(), Index{0}) != input[axis]) {
      fail("\"sizes\" ", sizes, " must add up to ", input[axis], ", the size of axis ", axis, " of the input ", input);
    }
    Shape start;
    start.resize(input.rank());
    for (Index i = 0; i < parts; start[axis] += sizes[i++]) {
      connect_block(*out[i], input.with(axis, sizes[i]), starts.emplace_back(start));
      if (axis == 0 && parts > 1) out[i]->source = nullptr, out[i]->field.clear();  // Its rows are not the batch's.
    }
  }

  StridedCopy copy(std::size_t output) const override { return {*in[0], *out[output], starts[output]}; }
};

inline const Register<Slice> kSlice{
    "Slice",
    {.doc = "Cuts its input along one axis, into one part for each output.", .outputs = LayerType::Outputs::Many}};

}  // namespace marvin

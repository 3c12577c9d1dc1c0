// InnerProduct: every output from the whole item.
#pragma once

#include "../steps/convert.hpp"
#include "linear.hpp"

namespace marvin {

struct InnerProduct : Linear {
  Layout wants(std::size_t /*i*/) const override { return Layout::Any; }

  void connect(Graph& graph) override {
    const Shape input = in[kData]->shape;
    // The weights take the order of the packed input, unless that would be mostly padding.
    const bool flatten = input.channels() <= kLanes / 2 && input.positions() > 1;
    in[kData] = graph.in_layout(in[kData], flatten ? Layout::Dense : Layout::Packed, *this);
    if (flatten)
      in[kData] = graph.derive(*this, {in[kData]}, Convert(Format::packed({input.items(), input.item_size()})));

    out[0]->set(Format::packed(Shape{input.items(), num_output}.extended_to(input.rank())));
    for (std::size_t axis = 0; axis < out[0]->field.size(); ++axis) {
      Field& field = out[0]->field[axis];
      field = {field.size + static_cast<double>(input[axis + 2] - 1) * field.gap, 0, field.offset};
    }
    geometry = {input.items(), in[kData]->stored_item_size(), out[0]->pitch};
    const Shape& item = in[kData]->shape;
    declare(graph, filters({num_output, item.channels(), item.positions()}), {num_output, input.item_size()},
            {num_output});
  }
};

inline const Register<InnerProduct> kInnerProduct{
    "InnerProduct", {.doc = "Multiplies the flattened item by a learned matrix. The output keeps the input's rank."}};

}  // namespace marvin

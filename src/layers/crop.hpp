// Crop, which takes the same block of every item, and ROI, which reads where each item's block starts.
#pragma once

#include "../steps/strided.hpp"
#include "data_origin.hpp"

namespace marvin {

struct Cropping : StridedLayer {
  Shape shape;

  void describe(Attributes& attributes) override {
    attributes.add("shape", shape,
                   {.doc = "The size of every axis but the batch, channels included. 0 keeps the whole axis.",
                    .min = 0,
                    .required = "[0, 4, 4]"});
  }

  void require_item_axes(const char* key, const Shape& list) const {
    if (list.rank() == in[0]->shape.rank() - 1) return;
    fail(quote(key), " is ", list, ", but the input ", in[0]->shape, " has ", in[0]->shape.rank() - 1,
         " axes besides the batch");
  }

  Shape block_shape() const {
    require_item_axes("shape", shape);
    Shape block = in[0]->shape;
    for (int axis = 1; axis < block.rank(); ++axis) {
      if (shape[axis - 1] > block[axis])
        fail("\"shape\" ", shape, " is larger than an item of the input ", in[0]->shape);
      if (shape[axis - 1] > 0) block[axis] = shape[axis - 1];
    }
    return block;
  }
};

struct Crop : Cropping {
  Shape start;
  Shape corner{0};  // With the batch axis.

  void describe(Attributes& attributes) override {
    Cropping::describe(attributes);
    attributes.add("start", start, {.doc = "The first cell along each of those axes. Centred by default.", .min = 0});
  }

  void connect(Graph& /*graph*/) override {
    const Shape block = block_shape();
    if (!start.empty()) require_item_axes("start", start);
    for (int axis = 1; axis < block.rank(); ++axis) {
      const Index room = in[0]->shape[axis] - block[axis];
      corner.push_back(start.empty() ? room / 2 : start[axis - 1]);
      if (corner.back() <= room) continue;
      fail("a block of ", block.from(1), " with \"start\" ", start, " reaches outside the input ", in[0]->shape);
    }
    connect_block(*out[0], block, corner);
  }

  StridedCopy copy(std::size_t /*output*/) const override { return {*in[0], *out[0], corner}; }
};

struct Roi : Cropping {
  struct Axis {
    Index room;
    Index stride;
  };

  void connect(Graph& /*graph*/) override {
    const Shape block = block_shape();
    const Index needed = block.items() * shape.rank();
    // A fixed table of starts may have been written for a larger batch.
    if (in[1]->source ? in[1]->shape.count() != needed : in[1]->shape.count() < needed) {
      fail("the starts ", quote(in[1]->name), " are ", in[1]->shape, "; the input ", in[0]->shape, " needs ",
           shape.rank(), " values for each item");
    }
    out[0]->field.clear();
    connect_block(*out[0], block, {});
  }

  static MARVIN_HOST_DEVICE void locate(Index item, const Axis* axes, int rank, In starts, Index* shifts,
                                        Fault outside) {
    Index shift = 0;
    for (int axis = 0; axis < rank; ++axis) {
      const double start = starts[item * rank + axis];
      if (start > -1 && start < static_cast<double>(axes[axis].room + 1)) {
        shift += static_cast<Index>(start) * axes[axis].stride;
      } else {
        outside.report(start);
      }
    }
    shifts[item] = shift;
  }

  StridedCopy copy(std::size_t /*output*/) const override { return {*in[0], *out[0]}; }

  void forward(Steps& steps) override {
    const Shape& input = in[0]->shape;
    const Shape strides = axis_strides(*in[0]);
    std::vector<Axis> axes;
    for (int axis = 1; axis < input.rank(); ++axis) axes.push_back({input[axis] - out[0]->shape[axis], strides[axis]});
    shifts = steps.scratch(Format::array<Index>(input.items()));
    steps.each<locate>({input.items()}, steps.graph.table(axes), shape.rank(), in[1], shifts,
                       text("the start {} in ", Origin(in[1]).name(), " puts a block of ", out[0]->shape.from(1),
                            " outside an item of ", input.from(1)));
    Cropping::forward(steps);
  }
};

inline const Register<Crop> kCrop{"Crop", {.doc = "Takes the same block of every item."}};

inline const Register<Roi> kRoi{
    "ROI",
    {.doc = "Takes features and starts, and crops each item at its own start: a zero-based coordinate for every axis "
            "but the batch.",
     .min_inputs = 2,
     .max_inputs = 2}};

}  // namespace marvin

// Convolution, and Deconvolution, which is its transpose.
#pragma once

#include "../steps/rearrange.hpp"
#include "linear.hpp"

namespace marvin {

// How a window widens the extent of the input that each position depends on.
inline std::vector<Field> field_through(const Window& window, std::vector<Field> field) {
  for (int axis = 0, slot = kAxes - static_cast<int>(field.size()); slot >= 0 && slot < kAxes; ++axis, ++slot) {
    Field& f = field[axis];
    f = {f.size + (window.taps.size[slot] - 1) * window.dilation[slot] * f.gap, f.gap * window.stride[slot],
         f.offset - window.padding[slot] * f.gap};
  }
  return field;
}

struct Convolution : Linear {
  WindowSettings window;
  Index group = 1;

  void describe(Attributes& attributes) override {
    constexpr double kMax = WindowSettings::kLargest;
    attributes.add("window", window.size,
                   {.doc = "The filter's size per spatial axis.", .min = 1, .max = kMax, .required = "[3, 3]"});
    attributes.add("stride", window.stride, {.doc = "The step between windows.", .min = 1, .max = kMax});
    attributes.add("padding", window.padding, {.doc = "Zeros on both sides of each axis.", .min = 0, .max = kMax});
    attributes.add("upscale", window.dilation,
                   {.doc = "Dilation: the step between taps.", .min = 1, .max = kMax, .alias = "dilation"});
    attributes.add("group", group,
                   {.doc = "Independent groups of channels; as many as channels is depthwise.", .min = 1});
    Linear::describe(attributes);
    attributes.ignore({"fwdAlgo", "bwdDataAlgo", "bwdFilterAlgo"});
  }

  void connect(Graph& graph) override {
    using Sizing = WindowSettings::Sizing;
    const Shape& input = in[kData]->shape;
    if (input.channels() % group != 0 || num_output % group != 0) {
      fail("\"group\" is ", group, ", which must divide both the ", input.channels(), " input channels and the ",
           num_output, " outputs");
    }
    const int rank = input.spatial().rank();
    const Window slide = window.over(input.spatial(), transposed ? Sizing::Transposed : Sizing::RoundDown);
    const Index x_channels = transposed ? num_output : input.channels();
    const Index y_channels = transposed ? input.channels() : num_output;
    geometry = {input.items(), round_up(x_channels, kLanes), round_up(y_channels, kLanes), 1, slide};
    out[0]->set(Format::packed({input.items(), num_output, (transposed ? slide.input : slide.output).shape(rank)}));
    out[0]->field = transposed ? std::vector<Field>{} : field_through(slide, in[kData]->field);

    const Shape shape{y_channels, x_channels / group, slide.taps.shape(rank)};
    Format format = filters(shape);
    if (group > 1) format.pitch = shape.channels();
    declare(graph, format, shape, Shape{1, num_output}.extended_to(shape.rank()));
    geometry.groups = group;
    // Padding lanes would fall into the last group.
    if (group > 1 && (x_channels % kLanes != 0 || y_channels % kLanes != 0)) run_as_one_group(graph);
  }

  // The filters are laid along a diagonal, with zeros between the groups.
  void run_as_one_group(Graph& graph) {
    const Shape grouped = in[kWeight]->shape;
    const Format whole = filters(grouped.with(1, grouped.channels() * group));
    const auto place = [strides = whole.strides(), outputs = grouped.items() / group, inputs = grouped.channels()](
                           Index filter, Index channel, Index tap) {
      return strides(filter, filter / outputs * inputs + channel, tap);
    };
    in[kWeight] = graph.derive(*this, {in[kWeight]}, Rearrange(whole, place));
    geometry.groups = 1;
  }
};

struct Deconvolution : Convolution {
  Deconvolution() { transposed = true; }
};

inline const Register<Convolution> kConvolution{
    "Convolution",
    {.doc = "Cross-correlates 1, 2 or 3 spatial axes with learned filters. The output size rounds down."}};

inline const Register<Deconvolution> kDeconvolution{
    "Deconvolution",
    {.doc = "The transpose of Convolution. The output size is (input - 1) * stride + window - 2 * padding."}};

}  // namespace marvin

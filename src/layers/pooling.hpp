// Pooling: the maximum or the mean of each window.
#pragma once

#include "convolution.hpp"
#include "pooling_max.hpp"

namespace marvin {

struct Pooling : Layer {
  enum class Mode : std::uint8_t { Max, AverageInclude, AverageExclude };
  enum class Rounding : std::uint8_t { Up, Down };

  Mode mode = Mode::Max;
  Rounding rounding = Rounding::Up;
  bool global = false;
  WindowSettings settings{.stride = {}};

  Window window;
  Value* winners = nullptr;

  void describe(Attributes& attributes) override {
    constexpr double kMax = WindowSettings::kLargest;
    attributes.choose("mode", mode, {"max", "average_include", "average_exclude"},
                      {.doc = "The averages differ in whether padding counts."});
    attributes.add("global", global, {.doc = "One window over the whole input.", .alias = "global_pooling"});
    attributes.add("window", settings.size,
                   {.doc = "The size per spatial axis, unless global.",
                    .min = 1,
                    .max = kMax,
                    .required = global ? nullptr : "[2, 2]"});
    attributes.add("stride", settings.stride,
                   {.doc = "The step between windows; the window by default.", .min = 1, .max = kMax});
    attributes.add("padding", settings.padding, {.doc = "Cells on both sides of each axis.", .min = 0, .max = kMax});
    attributes.choose("rounding", rounding, {"ceil", "floor"},
                      {.doc = "Of the output size. PyTorch's default is floor."});
  }

  Layout wants(std::size_t /*i*/) const override { return Layout::Packed; }

  void connect(Graph& /*graph*/) override {
    using Sizing = WindowSettings::Sizing;
    const Shape& input = in[0]->shape;
    if (global) settings = {.size = input.spatial()};
    if (settings.stride.empty()) settings.stride = settings.size;
    window = settings.over(input.spatial(), rounding == Rounding::Up ? Sizing::RoundUp : Sizing::RoundDown);
    out[0]->set(Format::packed({input.items(), input.channels(), window.output.shape(input.rank() - 2)}));
    out[0]->field = field_through(window, in[0]->field);
  }

  // Padding may count. The overhang that rounding up adds never does.
  static MARVIN_HOST_DEVICE ComputeT share_of_one_cell(const Window& window, const Point& out, Mode mode) {
    int cells = 1;
    MARVIN_UNROLL
    for (int axis = 0; axis < kAxes; ++axis) {
      const int border = mode == Mode::AverageInclude ? window.padding[axis] : 0;
      const int start = window.start(out, axis);
      cells *= greater(
          0, lesser(start + window.taps.size[axis], window.input.size[axis] + border) - greater(start, -border));
    }
    return 1 / static_cast<ComputeT>(greater(cells, 1));
  }

  static MARVIN_HOST_DEVICE void average(Cell cell, const Window& window, Index packs, Mode mode, PackIn x, PackOut y) {
    const Point out = window.output.point(cell.row);
    const Box box = Box::read_by(window, out);
    Pack sum{};
    MARVIN_EACH_POINT(in, box, out.item) sum += x[window.input.row(in) * packs + cell.column];
    y.put(cell, sum * share_of_one_cell(window, out, mode));
  }

  static MARVIN_HOST_DEVICE void spread(Cell cell, const Window& window, Index packs, Mode mode, PackIn dy,
                                        PackOut dx) {
    const Point in = window.input.point(cell.row);
    const Box box = Box::covering(window, in);
    Pack sum{};
    MARVIN_EACH_POINT(out, box, in.item) {
      sum += dy[window.output.row(out) * packs + cell.column] * share_of_one_cell(window, out, mode);
    }
    dx.put(cell, sum);
  }

  bool has_few_taps() const { return window.taps.positions <= UINT8_MAX; }

  void forward(Steps& steps) override {
    if (mode != Mode::Max) {
      steps.each<average>(out[0]->packs(), window, out[0]->packs().columns, mode, in[0], out[0]);
    } else {
      winners = has_few_taps() ? MaxPool<std::uint8_t>::forward(steps, window, in[0], out[0])
                               : MaxPool<int>::forward(steps, window, in[0], out[0]);
    }
  }

  void backward(Steps& steps) override {
    if (mode != Mode::Max) {
      steps.each<spread>(in[0]->packs(), window, in[0]->packs().columns, mode, steps.gradient(out[0]),
                         steps.gradient(in[0]));
    } else {
      (has_few_taps() ? MaxPool<std::uint8_t>::backward : MaxPool<int>::backward)(steps, window, in[0], out[0],
                                                                                  winners);
    }
  }
};

inline const Register<Pooling> kPooling{
    "Pooling",
    {.doc = "The maximum or mean of each window, over 1, 2 or 3 spatial axes. A window with no real cell gives 0."}};

}  // namespace marvin

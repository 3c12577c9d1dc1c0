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

  // A column for each item and pack, so that many threads share one window.
  static MARVIN_HOST_DEVICE Pack of_item(Cell cell, Divisor packs, Index positions, PackIn x) {
    const auto [item, column] = packs.divide(cell.column);
    return x[(item * positions + cell.row) * packs + column];
  }

  static MARVIN_HOST_DEVICE void store_mean(const Summed<Pack>& sum, ComputeT share, PackOut y) {
    y.put(sum.column, sum.total * share);
  }

  static MARVIN_HOST_DEVICE void spread_evenly(Cell cell, Divisor positions, Index packs, ComputeT share, PackIn dy,
                                               PackOut dx) {
    dx.put(cell, dy[positions.divide(cell.row).quotient * packs + cell.column] * share);
  }

  bool is_global_mean() const {
    return mode != Mode::Max && window.output.positions == 1 && window.taps.shape() == window.input.shape() &&
           Shape(window.padding, window.padding + kAxes) == Shape{0, 0, 0};
  }

  bool has_few_taps() const { return window.taps.positions <= UINT8_MAX; }

  void forward(Steps& steps) override {
    if (is_global_mean()) {
      const Index positions = window.input.positions;
      steps.sums<4>({positions, out[0]->packs().count()}, steps.bind<of_item>(in[0]->packs().columns, positions, in[0]),
                    steps.bind<store_mean>(1 / static_cast<double>(positions), out[0]));
    } else if (mode != Mode::Max) {
      steps.each<average>(out[0]->packs(), window, out[0]->packs().columns, mode, in[0], out[0]);
    } else {
      winners = has_few_taps() ? MaxPool<std::uint8_t>::forward(steps, window, in[0], out[0])
                               : MaxPool<int>::forward(steps, window, in[0], out[0]);
    }
  }

  void backward(Steps& steps) override {
    if (is_global_mean()) {
      steps.each<spread_evenly>(in[0]->packs(), window.input.positions, in[0]->packs().columns,
                                1 / static_cast<double>(window.input.positions), steps.gradient(out[0]),
                                steps.gradient(in[0]));
    } else if (mode != Mode::Max) {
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

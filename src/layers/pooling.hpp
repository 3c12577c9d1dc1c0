// Pooling: the maximum or the mean of each window.
#pragma once

#include "convolution.hpp"

namespace marvin {

// A box of coordinates, from `first` up to but not including `end`.
struct Box {
  int first[kAxes];
  int end[kAxes];

  // The real cells of one window.
  static MARVIN_HOST_DEVICE Box read_by(const Window& window, const Point& out) {
    Box box{};
    MARVIN_UNROLL
    for (int axis = 0; axis < kAxes; ++axis) {
      box.first[axis] = greater(window.start(out, axis), 0);
      box.end[axis] = lesser<int>(window.start(out, axis) + window.taps.size[axis], window.input.size[axis]);
    }
    return box;
  }

  // The windows that hold one cell.
  static MARVIN_HOST_DEVICE Box covering(const Window& window, const Point& in) {
    Box box{};
    MARVIN_UNROLL
    for (int axis = 0; axis < kAxes; ++axis) {
      const AxisDivisor& stride = window.stride[axis];
      const int padded = in.at[axis] + window.padding[axis];
      box.first[axis] = stride.divide(greater(padded - window.taps.size[axis] + stride, 0)).quotient;
      box.end[axis] = lesser<int>(stride.divide(padded).quotient + 1, window.output.size[axis]);
    }
    return box;
  }
};

#define MARVIN_EACH_POINT(point, box, item)                                                \
  for (Point point{item, {(box).first[0]}}; (point).at[0] < (box).end[0]; ++(point).at[0]) \
    for ((point).at[1] = (box).first[1]; (point).at[1] < (box).end[1]; ++(point).at[1])    \
      for ((point).at[2] = (box).first[2]; (point).at[2] < (box).end[2]; ++(point).at[2])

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

  // Which tap of its window each maximum came from, counted from 1. Zero passes no gradient.
  template <class Tap>
  struct alignas(sizeof(Tap) * kLanes) Winners : Lanes<Tap, kLanes> {};

  static MARVIN_HOST_DEVICE int tap_number(const Window& window, const Point& out, const Point& in) {
    const auto along = [&](int axis) { return in.at[axis] - window.start(out, axis); };
    return 1 + (along(0) * window.taps.size[1] + along(1)) * window.taps.size[2] + along(2);
  }

  // The first maximum wins. With `gates`, one that is not positive passes no gradient, as the ReLU before it would not.
  template <class Tap>
  static MARVIN_HOST_DEVICE void maximum(Cell cell, const Window& window, Index packs, bool gates, PackIn x, PackOut y,
                                         Winners<Tap>* winners) {
    const Point out = window.output.point(cell.row);
    const Box box = Box::read_by(window, out);
    Pack best{};
    Lanes<int, kLanes> taps{};
    bool first = true;
    MARVIN_EACH_POINT(in, box, out.item) {
      const Pack values = x[window.input.row(in) * packs + cell.column];
      const int tap = tap_number(window, out, in);
      MARVIN_EACH_LANE(lane) {
        if (first || values[lane] > best[lane] || values[lane] != values[lane])
          best[lane] = values[lane], taps[lane] = tap;
      }
      first = false;
    }
    y.put(cell, best);
    if (!winners) return;
    Winners<Tap> found;
    MARVIN_EACH_LANE(lane) found[lane] = static_cast<Tap>(gates && best[lane] <= 0 ? 0 : taps[lane]);
    winners[cell] = found;
  }

  template <class Tap>
  static MARVIN_HOST_DEVICE void to_winners(Cell cell, const Window& window, Index packs, const Winners<Tap>* winners,
                                            PackIn dy, PackOut dx) {
    const Point in = window.input.point(cell.row);
    const Box box = Box::covering(window, in);
    Pack sum{};
    MARVIN_EACH_POINT(out, box, in.item) {
      const Index at = window.output.row(out) * packs + cell.column;
      const Winners<Tap> found = winners[at];
      const Pack values = dy[at];
      const auto tap = static_cast<Tap>(tap_number(window, out, in));
      MARVIN_EACH_LANE(lane) sum[lane] += found[lane] == tap ? values[lane] : 0;
    }
    dx.put(cell, sum);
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

  bool taps_fit_a_byte() const { return window.taps.positions <= UINT8_MAX; }

  template <class Tap>
  void find_maxima(Steps& steps) {
    const Grid grid = out[0]->packs();
    if (in[0]->needs_gradient) winners = steps.scratch(Format::array<Winners<Tap>>(grid.count()));
    steps.each<maximum<Tap>>(grid, window, grid.columns, in[0]->rectified, in[0], out[0], winners);
  }

  void forward(Steps& steps) override {
    if (mode == Mode::Max) return taps_fit_a_byte() ? find_maxima<std::uint8_t>(steps) : find_maxima<int>(steps);
    steps.each<average>(out[0]->packs(), window, out[0]->packs().columns, mode, in[0], out[0]);
  }

  void backward(Steps& steps) override {
    Value* dy = steps.gradient(out[0]);
    Value* dx = steps.gradient(in[0]);
    const Grid grid = dx->packs();
    if (mode != Mode::Max) return steps.each<spread>(grid, window, grid.columns, mode, dy, dx);
    steps.gating(dx, [&] {
      taps_fit_a_byte() ? steps.each<to_winners<std::uint8_t>>(grid, window, grid.columns, winners, dy, dx)
                        : steps.each<to_winners<int>>(grid, window, grid.columns, winners, dy, dx);
    });
  }
};

inline const Register<Pooling> kPooling{
    "Pooling",
    {.doc = "The maximum or mean of each window, over 1, 2 or 3 spatial axes. A window with no real cell gives 0."}};

}  // namespace marvin

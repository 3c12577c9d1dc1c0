// The geometry of a sliding window. One and two spatial axes are three with leading axes of size 1.
#pragma once

#include "../device/views.hpp"
#include "../net/attributes.hpp"

namespace marvin {

inline constexpr int kAxes = 3;

struct Point {
  Index item;
  int at[kAxes];
};

// The spatial size of a packed tensor, whose rows are its points in order.
struct Extent {
  AxisDivisor size[kAxes];
  Divisor positions;

  Extent() = default;
  explicit Extent(const Shape& spatial) : positions(spatial.count()) {
    if (spatial.rank() > kAxes || spatial.count() > kMaxAxis) {
      fail("the spatial size ", spatial, " is beyond the limits of ", kAxes, " axes and 2^31 positions");
    }
    std::copy(spatial.begin(), spatial.end(), size + kAxes - spatial.rank());
  }

  MARVIN_HOST_DEVICE Point point(Index row) const {
    const auto [item, position] = positions.divide(row);
    const auto [line, x] = size[2].divide(static_cast<int>(position));
    const auto [z, y] = size[1].divide(line);
    return {item, {z, y, x}};
  }

  MARVIN_HOST_DEVICE Index row(const Point& point) const {
    return point.item * positions + ((point.at[0] * size[1] + point.at[1]) * size[2] + point.at[2]);
  }

  MARVIN_HOST_DEVICE bool holds(int axis, int coordinate) const {
    return static_cast<unsigned>(coordinate) < static_cast<unsigned>(size[axis]);
  }

  Shape shape(int rank = kAxes) const { return Shape(size + kAxes - rank, size + kAxes); }
};

struct Window {
  static constexpr Index kOutside = -1;

  Extent input;
  Extent output;
  Extent taps;
  AxisDivisor stride[kAxes] = {1, 1, 1};
  int padding[kAxes] = {0, 0, 0};
  int dilation[kAxes] = {1, 1, 1};

  MARVIN_HOST_DEVICE int start(const Point& out, int axis) const { return out.at[axis] * stride[axis] - padding[axis]; }

  // The input row that a tap of an output point reads.
  MARVIN_HOST_DEVICE Index input_row(const Point& out, const Point& tap) const {
    int at[kAxes];
    bool inside = true;
    MARVIN_UNROLL
    for (int axis = 0; axis < kAxes; ++axis) {
      at[axis] = start(out, axis) + tap.at[axis] * dilation[axis];
      inside &= input.holds(axis, at[axis]);
    }
    return inside ? input.row({out.item, {at[0], at[1], at[2]}}) : kOutside;
  }

  // The output row that reads an input point through a tap.
  MARVIN_HOST_DEVICE Index output_row(const Point& in, const Point& tap) const {
    int at[kAxes];
    bool inside = true;
    MARVIN_UNROLL
    for (int axis = 0; axis < kAxes; ++axis) {
      const int reach = in.at[axis] + padding[axis] - tap.at[axis] * dilation[axis];
      const auto [steps, rest] = stride[axis].divide(greater(reach, 0));
      at[axis] = steps;
      inside &= reach >= 0 && rest == 0 && output.holds(axis, steps);
    }
    return inside ? output.row({in.item, {at[0], at[1], at[2]}}) : kOutside;
  }

  bool has_unit_stride() const { return stride[0] == 1 && stride[1] == 1 && stride[2] == 1; }
  bool is_dilated() const { return dilation[0] > 1 || dilation[1] > 1 || dilation[2] > 1; }
  bool is_pointwise() const { return taps.positions == 1 && has_unit_stride() && input.positions == output.positions; }

  friend std::ostream& operator<<(std::ostream& stream, const Window& w) {
    return stream << w.input.shape() << w.output.shape() << " window" << w.taps.shape() << " stride"
                  << Shape(w.stride, w.stride + kAxes) << " padding" << Shape(w.padding, w.padding + kAxes)
                  << " dilation" << Shape(w.dilation, w.dilation + kAxes);
  }
};

// A window as a net file gives it.
struct WindowSettings {
  static constexpr double kLargest = 1 << 20;

  enum class Sizing : std::uint8_t { RoundDown, RoundUp, Transposed };

  Shape size{};
  Shape stride{1};
  Shape padding{0};
  Shape dilation{1};

  // For a transposed window, `given` is the output's size and the input's is worked out.
  Window over(const Shape& given, Sizing sizing) const {
    const int rank = given.rank();
    if (rank < 1 || rank > kAxes) fail("its input has ", rank, " spatial axes; it needs 1, 2 or 3");
    Window window;
    Shape taps;
    Shape found;
    for (int axis = 0, slot = kAxes - rank; axis < rank; ++axis, ++slot) {
      const auto along = [&](const Shape& list, const char* key) {
        if (list.rank() != 1 && list.rank() != rank) {
          fail(quote(key), " is ", list, ", but the input has ", rank, " spatial axes: ", given);
        }
        return static_cast<int>(list[list.rank() == 1 ? 0 : axis]);
      };
      taps.push_back(along(size, "window"));
      const Index step = window.stride[slot] = along(stride, "stride");
      const Index border = window.padding[slot] = along(padding, "padding");
      const Index span = (taps.back() - 1) * (window.dilation[slot] = along(dilation, "upscale")) + 1;
      // Rounding up lets a window overhang by less than a stride.
      const Index room = given[axis] + 2 * border - span + (sizing == Sizing::RoundUp ? step - 1 : 0);
      found.push_back(sizing == Sizing::Transposed ? (given[axis] - 1) * step + span - 2 * border
                      : room < 0                   ? 0
                                                   : room / step + 1);
      if (found.back() < 1)
        fail("the window ", size, " with padding ", padding, " does not fit the input's size ", given);
    }
    found.check_limits();
    window.taps = Extent(taps);
    window.input = Extent(sizing == Sizing::Transposed ? found : given);
    window.output = Extent(sizing == Sizing::Transposed ? given : found);
    return window;
  }
};

}  // namespace marvin

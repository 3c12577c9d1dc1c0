// The cells of a pooling window, and the windows of a cell.
#pragma once

#include "../convolution/window.hpp"

namespace marvin {

// A box of coordinates, from `first` up to but not including `end`.
struct Box {
  int first[kAxes];
  int end[kAxes];

  MARVIN_HOST_DEVICE bool is_empty() const { return first[0] >= end[0] || first[1] >= end[1] || first[2] >= end[2]; }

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

}  // namespace marvin

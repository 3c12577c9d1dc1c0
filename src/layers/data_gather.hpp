// From stored items to a batch: choosing, cropping, flipping, subtracting the mean and scaling, in one pass.
#pragma once

#include "../steps/range_check.hpp"
#include "data_order.hpp"

namespace marvin {

struct Gather {
  Element element = Element::Float;
  Index stored_size = 1;  // Of one item, before and after cropping.
  Index size = 1;
  bool reshapes = false;  // It crops or flips.
  Extent stored{};
  Extent cropped{};
  int flip_axis = kAxes - 1;
  bool mean_is_cropped = true;
  ComputeT scale = 1;
  ComputeT mean = 0;
  bool is_checked = true;
  bool will_narrow = false;  // Some layer takes the batch as StorageT.

  // A batch is copied by lines: rows of the crop, or else whole items. A thread takes kLanes numbers of one, `spacing`
  // apart, so that its neighbours read and write next to it.
  Index width = 1;
  AxisDivisor spacing{};
  Divisor threads_per_line{};

  // Returns the threads that an item takes.
  Index share_out() {
    width = reshapes ? Index{cropped.size[kAxes - 1]} : size;
    spacing = lesser<Index>(32, divide_up(width, kLanes));
    threads_per_line = divide_up(width, Index{spacing} * kLanes) * spacing;
    return size / width * threads_per_line;
  }

  // Where a thread's numbers lie in the stored item: lanes `first_lane` up to `end_lane` are inside it.
  struct Run {
    Index start;
    int step;
    int first_lane;
    int end_lane;

    MARVIN_HOST_DEVICE bool has(int lane) const { return lane >= first_lane && lane < end_lane; }
  };

  // The lanes that it takes to cover a distance.
  MARVIN_HOST_DEVICE int lanes_within(Index distance) const {
    return spacing.divide(static_cast<int>(lesser<Index>(greater<Index>(distance, 0), kLanes * spacing)) + spacing - 1)
        .quotient;
  }

  MARVIN_HOST_DEVICE Run source(const Pick& pick, Index offset, int lanes) const {
    if (pick.item == Pick::kZeros) return {};
    if (!reshapes) return {offset, spacing, 0, lanes};
    Point point = cropped.point(offset);  // Its "item" is the channel.
    MARVIN_UNROLL
    for (int axis = 0; axis < kAxes; ++axis) {
      point.at[axis] = pick.start[axis] +
                       (pick.flip && axis == flip_axis ? cropped.size[axis] - 1 - point.at[axis] : point.at[axis]);
    }
    if (!stored.holds(0, point.at[0]) || !stored.holds(1, point.at[1])) return {};
    const bool backward = pick.flip && flip_axis == kAxes - 1;
    const int from_edge = backward ? stored.size[2] - 1 - point.at[2] : point.at[2];
    return {stored.row(point), backward ? -spacing : +spacing, lanes_within(-from_edge),
            lesser(lanes, lanes_within(stored.size[2] - from_edge))};
  }

  // With the type known for the whole loop, the loads overlap.
  MARVIN_HOST_DEVICE Pack load(const char* items, Index first, const Run& run) const {
    Pack values;
    const auto load_all = [&](Element type) {
      MARVIN_EACH_LANE(lane) {
        values[lane] = run.has(lane) ? load_as<ComputeT>(type, items, first + run.start + lane * run.step) : 0;
      }
    };
    element == Element::UInt8   ? load_all(Element::UInt8)
    : element == Element::Float ? load_all(Element::Float)
                                : load_all(element);
    return values;
  }

  // The lanes that it does not have become zeros.
  template <class Has>
  MARVIN_HOST_DEVICE Pack scaled(Pack values, const Has& has, Fault bad_value) const {
    const ComputeT limit = will_narrow ? +kStorageOverflows : +kInfinity;
    bool fits = true;
    MARVIN_EACH_LANE(lane) {
      values[lane] = has(lane) ? values[lane] * scale - mean : 0;
      fits &= std::abs(values[lane]) < limit;
    }
    if (fits || !is_checked) return values;
    ComputeT bad = 0;
    MARVIN_EACH_LANE(lane) bad = std::abs(values[lane]) < limit ? bad : values[lane];
    bad_value.report(bad);
    return values;
  }

  static MARVIN_HOST_DEVICE void run(Cell cell, const Gather& self, const Pick* picks, const char* items,
                                     const char* mapped, In mean_file, Out batch, Fault bad_value) {
    const Pick pick = picks[cell.row];
    const auto [line, thread] = self.threads_per_line.divide(cell.column);
    const auto [piece, member] = self.spacing.divide(static_cast<int>(thread));
    const Index x = Index{piece} * self.spacing * kLanes + member;
    const Index offset = line * self.width + x;
    const int lanes = self.lanes_within(self.width - x);
    const Run run = self.source(pick, offset, lanes);
    Pack values = self.load(items ? items : mapped, pick.item * self.stored_size, run);
    if (mean_file) {
      MARVIN_EACH_LANE(lane) {
        if (run.has(lane))
          values[lane] -= mean_file[self.mean_is_cropped ? offset + lane * self.spacing : run.start + lane * run.step];
      }
    }
    values = self.scaled(values, [&](int lane) { return run.has(lane); }, bad_value);
    batch.put_spaced(cell.row * self.size + offset, self.spacing, values, lanes);
  }
};

}  // namespace marvin

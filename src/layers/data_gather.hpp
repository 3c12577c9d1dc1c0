// From stored items to a batch: choosing, cropping, flipping, subtracting the mean and scaling, in one pass.
#pragma once

#include "../graph/fault.hpp"
#include "data_order.hpp"

namespace marvin {

struct Gather {
  // A thread takes kLanes numbers that lie this far apart, so that its neighbours read and write next to it.
  static constexpr Index kSpacing = 32;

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
  bool will_narrow = false;  // Some layer takes the batch as StorageT.

  Index columns() const { return divide_up(size, kSpacing * kLanes) * kSpacing; }

  // Where in the stored item a number of the cropped one comes from.
  MARVIN_HOST_DEVICE Index source(const Pick& pick, Index offset) const {
    Point point = cropped.point(offset);  // Its "item" is the channel.
    bool inside = true;
    MARVIN_UNROLL
    for (int axis = 0; axis < kAxes; ++axis) {
      point.at[axis] = pick.start[axis] +
                       (pick.flip && axis == flip_axis ? cropped.size[axis] - 1 - point.at[axis] : point.at[axis]);
      inside &= stored.holds(axis, point.at[axis]);
    }
    return inside ? stored.row(point) : Window::kOutside;
  }

  // With the type known for the whole loop, the loads overlap.
  MARVIN_HOST_DEVICE Pack load(const char* items, Index first, const Lanes<Index, kLanes>& offsets) const {
    Pack values;
    const auto load_all = [&](Element type) {
      MARVIN_EACH_LANE(lane) values[lane] = load_as<ComputeT>(type, items, first + greater<Index>(offsets[lane], 0));
    };
    element == Element::UInt8   ? load_all(Element::UInt8)
    : element == Element::Float ? load_all(Element::Float)
                                : load_all(element);
    return values;
  }

  static MARVIN_HOST_DEVICE void run(Cell cell, const Gather& self, const Pick* picks, const char* items,
                                     const char* mapped, In mean_file, Out batch, Fault bad_value) {
    constexpr ComputeT kHalfOverflows = 65520;
    const Pick pick = picks[cell.row];
    const Index first = cell.column / kSpacing * kSpacing * kLanes + cell.column % kSpacing;
    Lanes<Index, kLanes> sources;
    MARVIN_EACH_LANE(lane) {
      const Index offset = first + lane * kSpacing;
      sources[lane] = offset >= self.size || pick.item == Pick::kZeros ? Window::kOutside
                      : self.reshapes                                  ? self.source(pick, offset)
                                                                       : offset;
    }
    const Pack values = self.load(items ? items : mapped, greater<Index>(pick.item, 0) * self.stored_size, sources);
    MARVIN_EACH_LANE(lane) {
      const Index offset = first + lane * kSpacing;
      if (offset >= self.size) continue;
      ComputeT value = 0;
      if (sources[lane] != Window::kOutside) {
        value =
            (values[lane] - (mean_file ? mean_file[self.mean_is_cropped ? offset : sources[lane]] : 0)) * self.scale -
            self.mean;
      }
      if (!is_finite(value) || (kStorage == Element::Half && self.will_narrow && std::abs(value) >= kHalfOverflows))
        bad_value.report(value);
      batch.put(cell.row * self.size + offset, value);
    }
  }
};

}  // namespace marvin

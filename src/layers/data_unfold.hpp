// From channel-first items to a packed batch in which the cells of a whole window are the channels of each position.
// It can crop, flip and scale on the way, as Gather does, which saves a batch a trip through memory.
#pragma once

#include "../steps/steps.hpp"
#include "data_gather.hpp"

namespace marvin {

class Unfolding {
 public:
  static constexpr int kMostTaps = 31;  // Of all axes together: each has a bit.

  // Where the lanes of one pack come from, relative to the window's start.
  struct Sources {
    Lanes<int, kLanes> taps;       // A bit for each axis. A padding lane has one that is never inside.
    Lanes<int, kLanes> stored[2];  // Plain and flipped.
    Lanes<int, kLanes> cropped;
    uint4 spacer;  // Neighbouring threads read neighbouring sources, which must not share cache banks.
  };

  Unfolding() = default;
  Unfolding(const Window& window, const Gather& gather, const DataOrder& order)
      : window_(window), gather_(gather), order_(order) {
    if (!gather.reshapes) gather_.stored = gather_.cropped = window.input;
  }

  static bool can_read(const Gather& gather) {
    return gather.stored_size <= INT32_MAX / 2 &&
           (gather.element == Element::UInt8 || gather.element == kCompute || gather.element == kStorage);
  }

  // The items are `picks`, or else those that `clock` gives in testing, or else all in order.
  void add_step(Steps& steps, Value* picks, Value* clock, Value* items, const char* mapped, Value* mean, Value* batch,
                const std::string& complaint) {
    const Shape size = window_.output.shape();
    const Index wanted = std::clamp<Index>(batch->packs().count() >> 17, 1, kMostLines);
    lines_ = static_cast<int>(round_up(divide_up(size[1], divide_up(size[1], wanted)), kAtOnce));
    strips_ = Extent(size.with(1, divide_up(size[1], lines_)));
    packs_ = static_cast<int>(batch->packs().columns);
    const Grid grid{batch->shape.items() * strips_.positions, packs_};
    Value* table = steps.graph.table(sources());
    const auto add = [&]<class T>() {
      steps.each<run<T>>(grid, *this, table, picks, clock, items, mapped, mean, batch, complaint);
    };
    gather_.element == Element::UInt8 ? add.operator()<std::uint8_t>()
    : gather_.element == kCompute     ? add.operator()<ComputeT>()
                                      : add.operator()<StorageT>();
  }

  // A thread takes one pack of several lines.
  template <class T>
  static MARVIN_HOST_DEVICE void run(Cell cell, const Unfolding& self, const Sources* table, const Pick* picks,
                                     const Index* clock, const char* items, const char* mapped, const ComputeT* mean,
                                     PackOut batch, Fault bad_value) {
    const Gather& gather = self.gather_;
    Point out = self.strips_.point(cell.row);
    out.at[1] *= self.lines_;
    Pick pick = picks   ? picks[out.item]
                : clock ? self.order_.pick_in_testing(*clock, out.item)
                        : Pick{out.item, {}, false};
    if (!gather.reshapes) pick = {pick.item, {}, false};
    const Sources& sources = table[cell.column];
    const Lanes<int, kLanes> taps = sources.taps;
    const Lanes<int, kLanes> offsets = sources.stored[pick.flip];
    items = (items ? items : mapped) + greater<Index>(pick.item, 0) * gather.stored_size * Index{sizeof(T)};

    const Reach deep = self.reach(pick, out, 0, 0);
    const Reach across = self.reach(pick, out, 2, self.window_.taps.size[0] + self.window_.taps.size[1]);
    const int end = lesser<int>(out.at[1] + self.lines_, self.window_.output.size[1]);
    for (Index pack = self.window_.output.row(out) * self.packs_ + cell.column; out.at[1] < end; out.at[1] += kAtOnce) {
      Pack values[kAtOnce];
      Reach down[kAtOnce]{};
      const auto has = [&](int line, int lane) { return (taps[lane] & ~down[line].taps) == 0; };
      const auto start = [&](int line) {
        return static_cast<int>(gather.stored.row({0, {deep.stored, down[line].stored, across.stored}}));
      };
      MARVIN_UNROLL
      for (int line = 0; line < kAtOnce; ++line) {
        down[line] = self.reach(pick, {0, {0, out.at[1] + line, 0}}, 1, self.window_.taps.size[0]);
        down[line].taps = pick.item == Pick::kZeros ? 0 : deep.taps | down[line].taps | across.taps;
        MARVIN_EACH_LANE(lane) {
          const unsigned at = has(line, lane) ? start(line) + offsets[lane] : 0;
          values[line][lane] = static_cast<ComputeT>(load_unaligned<T>(items, at));
        }
      }
      if (mean) {
        const Lanes<int, kLanes> mean_offsets = gather.mean_is_cropped ? sources.cropped : offsets;
        MARVIN_UNROLL
        for (int line = 0; line < kAtOnce; ++line) {
          const auto cropped =
              static_cast<int>(gather.cropped.row({0, {deep.cropped, down[line].cropped, across.cropped}}));
          const int first = gather.mean_is_cropped ? cropped : start(line);
          MARVIN_EACH_LANE(lane) {
            values[line][lane] -= mean[has(line, lane) ? static_cast<unsigned>(first + mean_offsets[lane]) : 0U];
          }
        }
      }
      MARVIN_UNROLL
      for (int line = 0; line < kAtOnce; ++line) {
        if (out.at[1] + line >= end) break;
        const Pack result = gather.scaled(values[line], [&](int lane) { return has(line, lane); }, bad_value);
        store_pack(batch.data, pack, result);
        pack += self.window_.output.size[2] * self.packs_;
      }
    }
  }

 private:
  static constexpr int kMostLines = 16;
  static constexpr int kAtOnce = 2;  // Lines whose loads overlap.

  // Along one axis: where a window starts, and the bits of its taps that are inside both the crop and the item.
  struct Reach {
    int cropped;
    int stored;
    unsigned taps;
  };

  MARVIN_HOST_DEVICE Reach reach(const Pick& pick, const Point& out, int axis, int first_bit) const {
    const int start = window_.start(out, axis);
    const int size = gather_.cropped.size[axis];
    const bool flips = pick.flip && axis == gather_.flip_axis;
    const int item_start = flips ? pick.start[axis] + size - gather_.stored.size[axis] : -pick.start[axis];
    const auto taps_before = [&](int place) {
      return (1U << lesser<int>(greater(place - start, 0), window_.taps.size[axis])) - 1;
    };
    const unsigned inside =
        taps_before(lesser(size, item_start + gather_.stored.size[axis])) & ~taps_before(greater(item_start, 0));
    return {start, pick.start[axis] + (flips ? size - 1 - start : start), inside << first_bit};
  }

  std::vector<Sources> sources() const {
    const Extent& taps = window_.taps;
    const Index channels = gather_.size / window_.input.positions;
    std::vector<Sources> table(packs_);
    for (Index i = 0; i < Index{packs_} * kLanes; ++i) {
      Sources& pack = table[i / kLanes];
      const auto lane = static_cast<int>(i % kLanes);
      pack.taps[lane] = INT32_MIN;
      if (i >= channels * taps.positions) continue;
      Point tap = taps.point(i / channels);
      tap.item = i % channels;
      pack.taps[lane] =
          1 << tap.at[0] | 1 << (taps.size[0] + tap.at[1]) | 1 << (taps.size[0] + taps.size[1] + tap.at[2]);
      pack.cropped[lane] = static_cast<int>(gather_.cropped.row(tap));
      pack.stored[0][lane] = static_cast<int>(gather_.stored.row(tap));
      tap.at[gather_.flip_axis] *= -1;
      pack.stored[1][lane] = static_cast<int>(gather_.stored.row(tap));
    }
    return table;
  }

  Window window_;
  Gather gather_;
  DataOrder order_;
  int lines_ = 1;
  int packs_ = 1;
  Extent strips_;
};

}  // namespace marvin

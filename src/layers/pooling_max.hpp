// Max pooling. Forward notes where each maximum came from, so backward never reads the large input.
#pragma once

#include "epilogue.hpp"
#include "pooling_window.hpp"

namespace marvin {

// The largest of the packs seen so far, lane by lane, and the tap of each. The first wins a tie; NaN wins always.
template <class Tap>
struct Maximum {
  Pack best;
  Lanes<int, kLanes> taps;

  MARVIN_HOST_DEVICE Maximum(const StoredPack<StorageT>& first, int tap) : best(first.unpacked()) {
    MARVIN_EACH_LANE(lane) taps[lane] = tap;
  }

  MARVIN_HOST_DEVICE void take(const StoredPack<StorageT>& stored, int tap) {
    const Pack values = stored.unpacked();
    MARVIN_EACH_LANE(lane) {
      if (values[lane] > best[lane] || values[lane] != values[lane]) best[lane] = values[lane], taps[lane] = tap;
    }
  }

  MARVIN_HOST_DEVICE Pack values() const { return best; }
  MARVIN_HOST_DEVICE int tap(int lane) const { return taps[lane]; }
};

// Taps are counted from 1. Zero passes no gradient.
template <class Tap>
struct alignas(sizeof(Tap) * kLanes) WinnersOf : Lanes<Tap, kLanes> {};

// The sum of the gradients of the windows that a cell has won, lane by lane.
template <class Tap>
struct Winnings {
  Pack sum{};

  MARVIN_HOST_DEVICE void add(int tap, const WinnersOf<Tap>& stored_winners, const StoredPack<StorageT>& stored) {
    const WinnersOf<Tap> winners = stored_winners;
    const Pack dy = stored.unpacked();
    MARVIN_EACH_LANE(lane) sum[lane] += winners[lane] == static_cast<Tap>(tap) ? dy[lane] : 0;
  }

  MARVIN_HOST_DEVICE Pack values() const { return sum; }
};

#if __CUDA_ARCH__ >= 800 && DATATYPE == 0
__device__ inline Pack unpacked_pairs(const __half2* pairs) {
  StoredPack<StorageT> stored;
  memcpy(&stored, pairs, sizeof stored);
  return stored.unpacked();
}

// Two lanes to an instruction, without conversions: overlapping windows are otherwise bound by arithmetic.
template <>
struct Maximum<std::uint8_t> {
  static constexpr unsigned kBothHalves = 0x10001;

  __half2 best[kLanes / 2];
  unsigned taps[kLanes / 2];

  __device__ Maximum(const StoredPack<StorageT> first, int tap) {
    memcpy(static_cast<void*>(best), &first, sizeof best);
    for (unsigned& pair : taps) pair = tap * kBothHalves;
  }

  __device__ void take(const StoredPack<StorageT> stored, int tap) {
    __half2 pairs[kLanes / 2];
    memcpy(static_cast<void*>(pairs), &stored, sizeof pairs);
    MARVIN_UNROLL
    for (int i = 0; i < kLanes / 2; ++i) {
      const unsigned wins = __hgt2_mask(pairs[i], best[i]);
      taps[i] = (tap * kBothHalves & wins) | (taps[i] & ~wins);
      best[i] = __hmax2_nan(pairs[i], best[i]);
    }
  }

  __device__ Pack values() const { return unpacked_pairs(best); }
  __device__ int tap(int lane) const { return taps[lane / 2] >> 16 * (lane % 2) & 0xffff; }
};

// The tap numbers are compared as the last bits of halves.
template <>
struct Winnings<std::uint8_t> {
  __half2 sum[kLanes / 2] = {};

  __device__ void add(int tap, const WinnersOf<std::uint8_t>& winners, const StoredPack<StorageT> stored) {
    const auto as_pair = [](unsigned bits) { return __builtin_bit_cast(__half2_raw, bits); };
    constexpr unsigned kOne = 0x3c;
    const uint2 words = *reinterpret_cast<const uint2*>(&winners);
    const __half2 wanted = as_pair(__byte_perm(tap, kOne, 0x4040));
    __half2 dy[kLanes / 2];
    memcpy(static_cast<void*>(dy), &stored, sizeof dy);
    MARVIN_UNROLL
    for (int i = 0; i < kLanes / 2; ++i) {
      const __half2 found = as_pair(__byte_perm(i < 2 ? words.x : words.y, kOne, i % 2 == 0 ? 0x4140 : 0x4342));
      sum[i] = __hfma2(__heq2(found, wanted), dy[i], sum[i]);
    }
  }

  __device__ Pack values() const { return unpacked_pairs(sum); }
};
#endif

template <class Tap>
struct MaxPool {
  using Winners = WinnersOf<Tap>;

  static MARVIN_HOST_DEVICE int tap_number(const Window& window, const Point& out, const Point& in) {
    const auto along = [&](int axis) { return in.at[axis] - window.start(out, axis); };
    return 1 + (along(0) * window.taps.size[1] + along(1)) * window.taps.size[2] + along(2);
  }

  // A window of a common size is unrolled, so that its loads overlap; a tap outside the input repeats the nearest
  // inside. kSide 0 takes any window. With `gates`, a maximum that is not positive passes no gradient.
  template <int kDepth, int kSide>
  static MARVIN_HOST_DEVICE void find(Cell cell, const Window& window, int packs, bool gates,
                                      const StoredPack<StorageT>* x, PackOut y, Winners* winners) {
    const Point out = window.output.point(cell.row);
    const Box box = Box::read_by(window, out);
    if (box.is_empty()) {
      if (winners) winners[cell] = {};
      return y.put(cell, {});
    }
    x += out.item * window.input.positions * packs + cell.column;
    const Point first{0, {box.first[0], box.first[1], box.first[2]}};
    Maximum<Tap> maximum(x[window.input.row(first) * packs], tap_number(window, out, first));
    const auto take = [&](const Point& in) {
      maximum.take(x[window.input.row(in) * packs], tap_number(window, out, in));
    };
    if constexpr (kSide == 0) {
      MARVIN_EACH_POINT(in, box, 0) take(in);
    } else {
      const auto along = [&](int axis, int step) { return lesser(box.first[axis] + step, box.end[axis] - 1); };
      MARVIN_UNROLL
      for (int i = 1; i < kDepth * kSide * kSide; ++i)
        take({0, {along(0, i / kSide / kSide), along(1, i / kSide % kSide), along(2, i % kSide)}});
    }
    const Pack best = maximum.values();
    y.put(cell, best);
    if (!winners) return;
    Winners found;
    MARVIN_EACH_LANE(lane) found[lane] = static_cast<Tap>(gates && best[lane] <= 0 ? 0 : maximum.tap(lane));
    winners[cell] = found;
  }

  // Each input cell asks the windows that hold it, of which there are at most kSide by kSide, unless that is 0.
  template <int kSide>
  static MARVIN_HOST_DEVICE void collect(Cell cell, const Window& window, int packs, const Winners* winners, PackIn dy,
                                         PackOut dx) {
    const Point in = window.input.point(cell.row);
    const Box box = Box::covering(window, in);
    const Index first = in.item * window.output.positions * packs + cell.column;
    constexpr int kNoTap = -1;
    winners += first;
    dy.data += first * kLanes;
    Winnings<Tap> sum;
    const auto add = [&](const Point& out, bool inside) {
      const Index at = Index{inside ? static_cast<int>(window.output.row(out)) : 0} * packs;
      sum.add(inside ? tap_number(window, out, in) : kNoTap, winners[at], dy.stored(at));
    };
    if constexpr (kSide == 0) {
      MARVIN_EACH_POINT(out, box, 0) add(out, true);
    } else {
      MARVIN_UNROLL
      for (int i = 0; i < kSide * kSide; ++i) {
        const Point out{0, {0, box.first[1] + i / kSide, box.first[2] + i % kSide}};
        add(out, out.at[1] < box.end[1] && out.at[2] < box.end[2]);
      }
    }
    dx.put(cell, sum.values());
  }

  // Windows that tile the input can each write their own cells.
  static MARVIN_HOST_DEVICE void hand_out(Cell cell, const Window& window, int packs, const Winners* winners, PackIn dy,
                                          PackOut dx) {
    const Point out = window.output.point(cell.row);
    const Box box = Box::read_by(window, out);
    const Winners found = winners[cell];
    const StoredPack<StorageT> values = dy.stored(cell);
    MARVIN_EACH_POINT(in, box, out.item) {
      Winnings<Tap> won;
      won.add(tap_number(window, out, in), found, values);
      dx.put(window.input.row(in) * packs + cell.column, won.values());
    }
  }

  static MARVIN_HOST_DEVICE Pack passed_on(Cell cell, const Winners* winners, PackIn dy) {
    const Winners found = winners[cell];
    Pack values = dy[cell];
    MARVIN_EACH_LANE(lane) values[lane] = found[lane] != 0 ? values[lane] : 0;
    return values;
  }

  template <int kDepth, int kSide>
  static Value* find_with(Steps& steps, const Window& window, Value* x, Value* y) {
    const Grid grid = y->packs();
    Value* winners = x->needs_gradient ? steps.scratch(Format::array<Winners>(grid.count())) : nullptr;
    steps.each<find<kDepth, kSide>>(grid, window, grid.columns, x->rectified, x, y, winners);
    return winners;
  }

  // Returns the winners, if backward needs them.
  static Value* forward(Steps& steps, const Window& window, Value* x, Value* y) {
    const Shape taps = window.taps.shape();
    if constexpr (sizeof(Tap) == 1) {
      if (taps == Shape{1, 2, 2}) return find_with<1, 2>(steps, window, x, y);
      if (taps == Shape{1, 3, 3}) return find_with<1, 3>(steps, window, x, y);
      if (taps == Shape{2, 2, 2}) return find_with<2, 2>(steps, window, x, y);
    }
    return find_with<0, 0>(steps, window, x, y);
  }

  static void backward(Steps& steps, const Window& window, Value* x, Value* y, Value* winners) {
    Value* dy = steps.gradient(y);
    Value* dx = steps.gradient(x);
    const Index packs = x->packs().columns;
    bool tiles = true;
    Index overlap = 0;
    for (int axis = 0; axis < kAxes; ++axis) {
      const int step = window.stride[axis];
      tiles &= step == window.taps.size[axis] &&
               window.output.size[axis] * step - window.padding[axis] >= window.input.size[axis];
      overlap = greater(overlap, divide_up(window.taps.size[axis], step));
    }
    const bool flat = window.input.size[0] == 1 && window.output.size[0] == 1 && window.taps.positions < UINT8_MAX;
    steps.gating(dx, [&] {
      if (tiles) return steps.each<hand_out>(y->packs(), window, packs, winners, dy, dx);
      if constexpr (sizeof(Tap) == 1) {
        if (flat && overlap == 2) return steps.each<collect<2>>(x->packs(), window, packs, winners, dy, dx);
        if (flat && overlap == 3) return steps.each<collect<3>>(x->packs(), window, packs, winners, dy, dx);
      }
      steps.each<collect<0>>(x->packs(), window, packs, winners, dy, dx);
    });
    // The pooled gradient has the same sum, and is several times smaller.
    if (Value* bias = bias_gradient_behind(steps, x))
      steps.sums<4>(y->packs(), steps.bind<passed_on>(winners, dy), steps.bind<store_total>(bias));
  }
};

}  // namespace marvin

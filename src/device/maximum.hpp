// The arithmetic of max pooling: which tap of a window holds the maximum, and the gradient that follows from that.
#pragma once

#include "views.hpp"

namespace marvin {

// Taps are counted from 1. Zero passes no gradient.
template <class Tap>
struct alignas(sizeof(Tap) * kLanes) WinnersOf : Lanes<Tap, kLanes> {};

// The largest of the packs seen so far, lane by lane, and the tap of each. The first wins a tie; NaN wins always.
template <class Tap>
struct Maximum {
  Pack best;
  Lanes<int, kLanes> taps;

  MARVIN_HOST_DEVICE void start(const StoredPack<StorageT>& first, int tap) {
    best = first.unpacked();
    MARVIN_EACH_LANE(lane) taps[lane] = tap;
  }

  MARVIN_HOST_DEVICE void take(const StoredPack<StorageT>& stored, int tap) {
    const Pack values = stored.unpacked();
    MARVIN_EACH_LANE(lane) {
      if (values[lane] > best[lane] || values[lane] != values[lane]) best[lane] = values[lane], taps[lane] = tap;
    }
  }

  MARVIN_HOST_DEVICE StoredPack<StorageT> stored() const { return StoredPack<StorageT>::of(best); }

  // With `gates`, a maximum that is not positive passes no gradient.
  MARVIN_HOST_DEVICE WinnersOf<Tap> winners(bool gates) const {
    WinnersOf<Tap> found;
    MARVIN_EACH_LANE(lane) found[lane] = static_cast<Tap>(gates && best[lane] <= 0 ? 0 : taps[lane]);
    return found;
  }
};

// The sum of the gradients of the windows that a cell has won, lane by lane.
template <class Tap>
struct Winnings {
  Pack sum{};

  MARVIN_HOST_DEVICE void add(int tap, const WinnersOf<Tap>& stored_winners, const StoredPack<StorageT>& stored) {
    const WinnersOf<Tap> winners = stored_winners;
    const Pack dy = stored.unpacked();
    MARVIN_EACH_LANE(lane) sum[lane] += winners[lane] == static_cast<Tap>(tap) ? dy[lane] : 0;
  }

  MARVIN_HOST_DEVICE void put(PackOut dx, Index pack) const { dx.put(pack, sum); }
};

#if __CUDA_ARCH__ >= 800 && DATATYPE == 0
// Two lanes to an instruction, without conversions: overlapping windows are otherwise bound by arithmetic.
template <>
struct Maximum<std::uint8_t> {
  static constexpr unsigned kBothHalves = 0x10001;

  __half2 best[kLanes / 2];
  unsigned taps[kLanes / 2];

  __device__ void start(const StoredPack<StorageT> first, int tap) {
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

  __device__ StoredPack<StorageT> stored() const {
    StoredPack<StorageT> pack;
    memcpy(&pack, best, sizeof pack);
    return pack;
  }

  __device__ WinnersOf<std::uint8_t> winners(bool gates) const {
    const auto pair = [&](int i) { return gates ? taps[i] & ~__hle2_mask(best[i], __half2{0, 0}) : taps[i]; };
    return __builtin_bit_cast(WinnersOf<std::uint8_t>,
                              uint2{__byte_perm(pair(0), pair(1), 0x6420), __byte_perm(pair(2), pair(3), 0x6420)});
  }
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

  __device__ void put(PackOut dx, Index pack) const {
    StoredPack<StorageT> stored;
    memcpy(&stored, sum, sizeof stored);
    dx.put(pack, stored);
  }
};
#endif

}  // namespace marvin

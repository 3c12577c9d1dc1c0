// Random numbers without state: each is a function of a seed and a position.
// So the CPU and the GPU draw the same ones, and a counter is all that a resumed run needs.
#pragma once

#include <cmath>

#include "config.hpp"

namespace marvin {

struct Random {
  std::uint64_t key = 0;

  // An independent stream, such as one layer's or one batch's.
  MARVIN_HOST_DEVICE Random fork(Index branch) const { return {bits(branch) ^ 0x5851f42d4c957f2dULL}; }

  // SplitMix64 (Steele, Lea and Flood, 2014).
  MARVIN_HOST_DEVICE std::uint64_t bits(Index position) const {
    std::uint64_t z = key + (static_cast<std::uint64_t>(position) + 1) * 0x9e3779b97f4a7c15ULL;
    z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9ULL;
    z = (z ^ (z >> 27)) * 0x94d049bb133111ebULL;
    return z ^ (z >> 31);
  }

  // In [0, 1).
  MARVIN_HOST_DEVICE double uniform(Index position) const {
    return static_cast<double>(bits(position) >> 11) * 0x1p-53;
  }

  MARVIN_HOST_DEVICE Index below(Index limit, Index position) const {
    return static_cast<Index>(uniform(position) * static_cast<double>(limit));
  }

  MARVIN_HOST_DEVICE double normal(Index position) const {
    constexpr double kTurn = 6.283185307179586;
    return std::sqrt(-2 * std::log(1 - uniform(2 * position))) * std::cos(kTurn * uniform(2 * position + 1));
  }

  // Where a shuffle of 0..count-1 sends `position`. A Feistel network permutes the next power of four, and is
  // applied until it lands in range.
  MARVIN_HOST_DEVICE Index shuffled(Index position, Index count) const {
    constexpr int kRounds = 6;
    int half_bits = 2;
    while ((Index{1} << (2 * half_bits)) < count) ++half_bits;
    const Index mask = (Index{1} << half_bits) - 1;
    do {
      Index left = position >> half_bits;
      Index right = position & mask;
      for (int round = 0; round < kRounds; ++round) {
        const Index mixed = left ^ static_cast<Index>(bits(right * kRounds + round) & mask);
        left = right;
        right = mixed;
      }
      position = left << half_bits | right;
    } while (position >= count);
    return position;
  }
};

}  // namespace marvin

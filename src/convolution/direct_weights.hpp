// Brings the direct kernel's filters into shared memory, in the order that the tensor cores read them.
#pragma once

#include "direct_launch.hpp"

namespace marvin::direct {

#if MARVIN_HAS_WARPGROUPS

// The column of the product that makes a channel. In this order each thread ends up with whole packs.
__device__ inline int column_of(int channel) {
  return (channel & ~31) + channel % 8 / 2 * 8 + channel / 8 % 4 * 2 + channel % 2;
}

// For every eight packs of the sum, a swizzled row for each column, with zeros beyond the last pack and the last
// channel. Stacked slices come oldest first, and the oldest takes the last tap in depth.
template <int kColumns, int kSlices>
__device__ void fetch_filters(const Launch& launch, uint4* filters) {
  constexpr unsigned kWidth = kColumns * kSlices;
  const int size = launch.in_channels * launch.taps;
  const int taps_per_slice = launch.taps / kSlices;
  const auto place = [](unsigned k, unsigned column) { return (k / 8 * kWidth + column) * 8 + ((k ^ column) % 8); };
  struct Source {
    int tap;
    int summed;  // The pack's first channel.
    int made;
    bool real;
  };
  const auto source = [&](unsigned k, unsigned channel, int summed_channels, int made_channels) {
    const auto [tap, pack] = launch.packs_per_tap.divide(k);
    const int made = blockIdx.y * kColumns + channel % kColumns;
    return Source{static_cast<int>(kSlices - 1 - channel / kColumns) * taps_per_slice + tap, pack * kLanes, made,
                  tap < taps_per_slice && pack * kLanes < summed_channels && made < made_channels};
  };

  const unsigned count = launch.filter_packs;
#pragma unroll 2
  for (unsigned i = threadIdx.x; !launch.mirrored && i < count; i += blockDim.x) {
    const unsigned k = i / (8 * kWidth) * 8 + i % 8;
    const unsigned channel = i / 8 % kWidth;
    const Source from = source(k, channel, launch.in_channels, launch.out_channels);
    const int offset = from.real ? from.made * size + from.tap * launch.in_channels + from.summed : 0;
    hopper::fetch(hopper::pack_address(filters) + place(k, column_of(channel)), launch.filters + offset, from.real);
  }

  // Mirrored, a stored pack runs across eight columns, so it is dealt out number by number.
  constexpr int kInFlight = 5;
#pragma unroll 1
  for (unsigned first = threadIdx.x; launch.mirrored && first < count; first += kInFlight * blockDim.x) {
    const unsigned term = threadIdx.x % kLanes;
    uint4 loaded[kInFlight];
    MARVIN_UNROLL
    for (unsigned j = 0, i = first; j < kInFlight; ++j, i += blockDim.x) {
      const Source from = source(i / kWidth, i % kWidth - term, launch.out_channels, launch.in_channels);
      const int offset = (from.summed + term) * size + (launch.taps - 1 - from.tap) * launch.in_channels + from.made;
      loaded[j] = from.real ? *reinterpret_cast<const uint4*>(launch.filters + offset) : uint4{};
    }
    __syncwarp();  // Keeps the compiler from putting off loads.
    MARVIN_UNROLL
    for (unsigned j = 0, i = first; j < kInFlight; ++j, i += blockDim.x) {
      if (i >= count) break;
      StorageT numbers[kLanes];
      memcpy(static_cast<void*>(numbers), &loaded[j], sizeof numbers);
      const unsigned column = column_of(i % kWidth - term);
      MARVIN_EACH_LANE(lane) {
        reinterpret_cast<StorageT*>(filters + place(i / kWidth, column + lane % 2) + lane / 2 * 64)[term] =
            numbers[lane];
      }
    }
  }
}

#endif

}  // namespace marvin::direct

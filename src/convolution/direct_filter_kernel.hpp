// The filter gradient of a layer with few channels, on Hopper. Each block keeps a part of the gradient in registers
// while it goes through its tiles, and a second kernel adds up the blocks.
#pragma once

#include "patch.hpp"

namespace marvin::direct_filter {

using direct::kSide;

inline constexpr int kSlotRows = 64;

// The 64 rows of one product: evenly spaced units, each the channels of one plane under one tap.
struct Slot {
  unsigned operand;
  short first_unit;
  short units;
};

struct Slots {
  static constexpr int kMost = 80;
  static constexpr int kSpare = 16;  // The last block may work on more than there are.

  int count = 0;
  Slot at[kMost];
};

struct Launch {
  direct::Patch x;
  direct::Patch y;
  int x_size;
  int x_line;
  int x_slice;
  int stage_size;
  int stage_count;
  direct::Tiling tiling;
  Slots slots;
  int stages;       // Tiles in shared memory at once.
  float* partials;  // [block][slot][row][column]
};

#ifdef __CUDACC__

// As many as have room for their sums in registers.
MARVIN_HOST_DEVICE constexpr int most_groups(int sums_per_row) {
  return sums_per_row <= 96 ? 5 : sums_per_row <= 128 ? 4 : 3;
}

// One more warp, the last, keeps the stages filled.
template <int kColumns, int kSlices, int kSlotsPerGroup>
__global__ void __launch_bounds__(MARVIN_HAS_WARPGROUPS
                                      ? most_groups(kColumns * kSlices * kSlotsPerGroup) * hopper::kGroupThreads + 32
                                      : 32) correlate_tiles([[maybe_unused]] const __grid_constant__ Launch launch) {
#if MARVIN_HAS_WARPGROUPS
  const int group = __shfl_sync(0xffffffffU, threadIdx.x / hopper::kGroupThreads, 0);
  const int groups = blockDim.x / hopper::kGroupThreads;
  const int thread = threadIdx.x % hopper::kGroupThreads;
  const unsigned first_stage = hopper::pack_address(hopper::shared_memory()) + hopper::kAlignment;
  hopper::Ring ring(0, launch.stages);
  if (group == groups) ring.initialise(4 * groups), launch.x.prefetch_map(), launch.y.prefetch_map();
  hopper::publish();
  __syncthreads();
  await_inputs();

  if (group == groups) {
    for (int tile = blockIdx.x; thread == 0 && tile < launch.tiling.count; tile += gridDim.x, ring.advance()) {
      const direct::Corner corner = launch.tiling.corner(tile);
      const unsigned x = first_stage + ring.stage * launch.stage_size;
      ring.await_empty();
      ring.filled().expect(launch.stage_count);
      launch.x.fetch(corner, 0, x, ring.filled());
      launch.y.fetch(corner, blockIdx.z * kColumns, x + launch.x_size, ring.filled());
    }
    return;
  }

  constexpr int kLine = kSide * kColumns / kLanes;
  constexpr int kWidth = kColumns * kSlices;
  const int first_slot = (blockIdx.y * groups + group) * kSlotsPerGroup;
  std::uint64_t slots[kSlotsPerGroup];
  MARVIN_UNROLL
  for (int i = 0; i < kSlotsPerGroup; ++i) {
    const unsigned slot = launch.slots.at[first_slot + i].operand;
    slots[i] = hopper::across_packs(launch.x.width, slot >> 16, launch.x_line) | (slot & 0xffff);
  }
  hopper::Sums<kWidth> sums[kSlotsPerGroup] = {};
  for (auto& slot : sums) slot.pin();
  hopper::Arrival last = ring.emptied();
  for (int tile = blockIdx.x; tile < launch.tiling.count; tile += gridDim.x, ring.advance()) {
    unsigned x = first_stage + ring.stage * launch.stage_size;
    std::uint64_t y = hopper::across_packs(kColumns / kLanes, kSide * kLine, kLine) | (x + launch.x_size);
    ring.await_full();
    int slice = 0;
#pragma unroll 1
    do {
      hopper::begin_products();
      MARVIN_UNROLL
      for (int line = 0; line < kSide; line += 2) {
        MARVIN_UNROLL
        for (int i = 0; i < kSlotsPerGroup; ++i)
          sums[i].template add<1>(slots[i] + (x + line * launch.x_line), y + line * kLine);
      }
      hopper::commit();
      x += launch.x_slice, y += kSide * kLine;
    } while (++slice < launch.tiling.depth);
    // These products run on while the stage before them is filled again.
    hopper::await_products<1>();
    if (tile != blockIdx.x && thread % 32 == 0) last.arrive();
    last = ring.emptied();
  }
  hopper::await_products();
  for (auto& slot : sums) slot.pin();

  const int columns = gridDim.z * kWidth;
  MARVIN_UNROLL
  for (int i = 0; i < kSlotsPerGroup; ++i) {
    if (first_slot + i >= launch.slots.count) continue;
    const int first_row =
        (blockIdx.x * launch.slots.count + first_slot + i) * kSlotRows + thread / 32 * 16 + thread % 32 / 4;
    float* first = launch.partials + Index{first_row} * columns + blockIdx.z * kWidth + thread % 4 * 2;
    MARVIN_UNROLL
    for (int pair = 0; pair < kWidth / 4; ++pair)
      *reinterpret_cast<float2*>(first + pair % 2 * 8 * columns + pair / 2 * 8) = {sums[i].at[2 * pair],
                                                                                   sums[i].at[2 * pair + 1]};
  }
#endif
}

#endif

}  // namespace marvin::direct_filter

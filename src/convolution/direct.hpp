// Our own convolution for Hopper, for layers with few channels, where cuDNN reads the input again for every tap.
// The filters stay in shared memory, and each warpgroup works through tiles of its own.
#pragma once

#include "patch.hpp"

namespace marvin::direct {

inline constexpr int kMostGroups = 6;

struct Launch {
  static constexpr int kMostSteps = 224;

  Patch patch;
  Problem problem;
  Tiling tiling;
  AxisDivisor taps;
  int buffers;  // For each warpgroup: 1, or 2 if there is room.
  int steps;    // Each sums over two packs. They are ordered by plane, then tap, then place in the cell.
  unsigned patch_operands[kMostSteps];
  Operands operands;
};

#if MARVIN_HAS_WARPGROUPS

// The column of the product that makes a channel. In this order each thread ends up with whole packs.
__device__ inline int column_of(int channel) {
  return (channel & ~31) + channel % 8 / 2 * 8 + channel / 8 % 4 * 2 + channel % 2;
}

// A row of columns for each pack of the sum, with zeros beyond the last pack and the last channel.
template <int kColumns>
__device__ void fetch_filters(const Launch& launch, uint4* filters) {
  const Problem& p = launch.problem;
  const int first = static_cast<int>(blockIdx.y) * kColumns;
  const int size = static_cast<int>(p.in_channels) * launch.taps;
#pragma unroll 4
  for (int i = threadIdx.x; i < launch.steps * 2 * kColumns; i += blockDim.x) {
    const auto [unit, in_cell] = launch.patch.width.divide(i / kColumns);
    const auto [plane, tap] = launch.taps.divide(unit);
    const int pack = plane * launch.patch.width + in_cell;
    if (p.unknown == Unknown::Output) {
      const int filter = first + i % kColumns;
      const bool real = pack < launch.patch.packs && filter < p.out_channels;
      hopper::fetch(hopper::pack_address(filters) + i / kColumns * kColumns + column_of(i % kColumns),
                    launch.operands.w + (real ? filter * size + tap * p.in_channels + pack * kLanes : 0), real);
      continue;
    }
    // Here a stored pack runs across eight columns, so it is dealt out number by number.
    const int term = i % kLanes;
    const int channel = i % kColumns - term;
    const bool real = pack < launch.patch.packs && first + channel < p.in_channels;
    const StorageT* stored =
        launch.operands.w + (pack * kLanes + term) * size + (launch.taps - 1 - tap) * p.in_channels + first + channel;
    const uint4 words = real ? *reinterpret_cast<const uint4*>(stored) : uint4{};
    StorageT numbers[kLanes];
    memcpy(static_cast<void*>(numbers), &words, sizeof words);
    MARVIN_EACH_LANE(lane)
    reinterpret_cast<StorageT*>(filters + i / kColumns * kColumns + column_of(channel + lane))[term] = numbers[lane];
  }
}

template <int kColumns>
__device__ void store_tile(const Launch& launch, const Point& tile, const hopper::Sums<kColumns>& sums, int thread) {
  const Problem& p = launch.problem;
  const Index packs = p.result_columns() / kLanes;
  MARVIN_UNROLL
  for (int half = 0; half < 2; ++half) {
    const Point point{tile.item, {tile.at[0], tile.at[1] + thread / 32 * 2 + half, tile.at[2] + thread % 32 / 4}};
    if (!launch.tiling.covered.holds(1, point.at[1]) || !launch.tiling.covered.holds(2, point.at[2])) continue;
    const Index row = launch.tiling.covered.row(point);
    MARVIN_UNROLL
    for (int block = 0; block < kColumns / 32; ++block) {
      const Index column = (blockIdx.y * kColumns + block * 32) / kLanes + thread % 4;
      if (column >= packs) continue;
      Pack values;
      MARVIN_EACH_LANE(lane) values[lane] = sums.at[block * 16 + lane / 2 * 4 + half * 2 + lane % 2];
      const Cell cell{row, column, row * packs + column};
      store_pack(launch.operands.result(p.unknown), cell, completed(p, launch.operands, cell, values));
    }
  }
}

#endif

#ifdef __CUDACC__

template <int kColumns>
__global__ void __launch_bounds__(MARVIN_HAS_WARPGROUPS ? kMostGroups* hopper::kGroupThreads : 32)
    convolve_tiles([[maybe_unused]] const __grid_constant__ Launch launch) {
#if MARVIN_HAS_WARPGROUPS
  const Patch& patch = launch.patch;
  const int group = __shfl_sync(0xffffffffU, threadIdx.x / hopper::kGroupThreads, 0);
  const int thread = threadIdx.x % hopper::kGroupThreads;
  const int size = patch.size();
  const unsigned filters = hopper::pack_address(hopper::shared_memory()) + hopper::kAlignment;
  const unsigned first_buffer = filters + launch.steps * 2 * kColumns;
  const Index stride = gridDim.x * (blockDim.x / hopper::kGroupThreads);
  const auto fetch = [&](Index tile, int buffer) {
    if (thread != 0 || tile >= launch.tiling.count) return;
    const hopper::Arrival arrival(buffer);
    arrival.expect(patch.count());
    patch.fetch(launch.tiling.corner(tile), 0, first_buffer + buffer * size, arrival);
  };
  const std::uint64_t patch_layout = hopper::along_packs(patch.width, 0, patch.line());
  Index tile = group * gridDim.x + blockIdx.x;
  for (int i = 0; thread == 0 && i < launch.buffers; ++i) hopper::Arrival(group * launch.buffers + i).initialise();
  hopper::publish();
  await_inputs();

  for (int i = 0; i < launch.buffers; ++i) fetch(tile + i * stride, group * launch.buffers + i);
  fetch_filters<kColumns>(launch, hopper::shared_memory() + hopper::kAlignment);
  hopper::publish();
  __syncthreads();
  hopper::Sums<kColumns> sums{};
  for (int turn = 0; tile < launch.tiling.count; tile += stride, ++turn) {
    const int buffer = group * launch.buffers + (turn & (launch.buffers - 1));
    hopper::Arrival(buffer).await(turn >> (launch.buffers - 1));
    int step = 0;
    do {
      sums.add(patch_layout | (first_buffer + buffer * size + launch.patch_operands[step]),
               hopper::along_packs(1, kColumns, kSide) | (filters + step * 2 * kColumns), step > 0);
    } while (++step < launch.steps);
    hopper::commit();
    hopper::await_products();
    sums.pin();
    hopper::sync_group(group);
    fetch(tile + launch.buffers * stride, buffer);
    store_tile(launch, launch.tiling.corner(tile), sums, thread);
  }
#endif
}

#endif

// The gradient of the input is the same sum, with the roles swapped and the filters mirrored.
inline Patch patch_of(const Problem& problem) {
  const Window& window = problem.window;
  const bool mirrored = problem.unknown == Unknown::Input;
  const Index channels = mirrored ? problem.out_channels : problem.in_channels;
  Patch patch(mirrored ? window.output : window.input, channels, channels, window.taps);
  for (int axis = 0; axis < kAxes; ++axis)
    patch.lead[axis] = mirrored ? window.taps.size[axis] - 1 - window.padding[axis] : window.padding[axis];
  return patch;
}

// The recipe is the number of channels that a block makes, and the buffers that a warpgroup has.
inline Plan restore([[maybe_unused]] const Device& device, [[maybe_unused]] const Problem& problem,
                    Constraints /*constraints*/, [[maybe_unused]] const std::string& recipe) {
#ifdef __CUDACC__
  const Patch patch = patch_of(problem);
  const Extent& taps = problem.window.taps;
  const Index depth = patch.packs * taps.positions;
  const Index columns = recipe.starts_with("32") ? 32 : 64;
  const int buffers = recipe.ends_with("x2") ? 2 : 1;
  const auto kernel = columns == 32 ? convolve_tiles<32> : convolve_tiles<64>;
  const Index filter_packs = hopper::kAlignment + round_up(depth, 2) * columns;
  const Index groups =
      lesser<Index>(kMostGroups, (hopper::prepare(device, kernel) - filter_packs) / buffers / patch.size());
  if (depth > Index{2} * Launch::kMostSteps || groups < 1) fail("the filters do not fit in shared memory");

  const Tiling tiling(problem.unknown == Unknown::Input ? problem.window.input : problem.window.output, problem.items);
  Launch launch{patch, problem, tiling, Index{taps.positions}, buffers, static_cast<int>(divide_up(depth, 2)), {}, {}};
  const auto start = [&](Index k) {
    const Index unit = k / patch.width;
    return patch.start(unit / taps.positions, taps.point(unit % taps.positions)) +
           static_cast<unsigned>(k % patch.width);
  };
  for (Index k = 0; k < depth; k += 2) {
    launch.patch_operands[k / 2] =
        start(k) | static_cast<unsigned>(hopper::along_packs(1, start(lesser(k + 1, depth - 1)) - start(k), 0));
  }
  const Index slices = divide_up(problem.result_columns(), columns);
  const Index blocks = std::clamp<Index>(device.properties().multiProcessorCount / slices, 1, tiling.count);
  const Index bytes = (filter_packs + groups * buffers * patch.size()) * Index{sizeof(uint4)};
  const auto run = [=](const Queue& queue, const Operands& operands, char* /*workspace*/) {
    Launch bound = launch;
    bound.operands = operands;
    bound.patch.point_at(problem.unknown == Unknown::Output ? operands.x : operands.y, problem.items);
    kernel<<<dim3(blocks, slices), groups * hopper::kGroupThreads, bytes, queue.stream>>>(bound);
    check_launch();
  };
  return {recipe, 0, run, true};
#else
  fail("this build has no GPU code");
#endif
}

inline std::vector<Engine::Draft> propose(const Device& device, const Problem& problem, Constraints constraints) {
  std::vector<Engine::Draft> drafts;
  if (!suits(device, problem) || problem.unknown == Unknown::Filter) return drafts;
  for (const char* recipe : {"32x1", "64x1", "32x2", "64x2"})
    drafts.emplace_back([=, &device] { return restore(device, problem, constraints, recipe); });
  return drafts;
}

inline constexpr Engine kEngine{"direct", propose, restore};

}  // namespace marvin::direct

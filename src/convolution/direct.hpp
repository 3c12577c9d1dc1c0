// Our own convolution for Hopper, for layers with few channels, where cuDNN reads the input again for every tap.
// The filters stay in shared memory. A warpgroup fetches the input under 8 by 8 outputs once, as planes of packs,
// and each tap is then only another starting address for the tensor cores.
#pragma once

#include "hopper.hpp"
#include "problem.hpp"

namespace marvin::direct {

inline constexpr int kSide = 8;
inline constexpr int kMostGroups = 6;

// The patch of a source tensor that one tile of results reads, and its place in shared memory.
struct Patch {
  Extent source;
  Extent result;
  Extent tiles;
  Extent cells;
  int lead[kAxes];  // How far before its tile a patch starts.
  AxisDivisor packs;
  int count;  // Of packs in all.

  Patch() = default;

  // The gradient of the input is the same sum with the roles swapped and the filters mirrored.
  explicit Patch(const Problem& p) {
    const Window& window = p.window;
    const bool mirrored = p.unknown == Unknown::Input;
    source = mirrored ? window.output : window.input;
    result = mirrored ? window.input : window.output;
    tiles = Extent({result.size[0], divide_up(result.size[1], kSide), divide_up(result.size[2], kSide)});
    cells = Extent({window.taps.size[0], window.taps.size[1] + kSide - 1, window.taps.size[2] + kSide - 1});
    for (int axis = 0; axis < kAxes; ++axis)
      lead[axis] = mirrored ? window.taps.size[axis] - 1 - window.padding[axis] : window.padding[axis];
    packs = (mirrored ? p.out_channels : p.in_channels) / kLanes;
    count = static_cast<int>(lesser<Index>(cells.positions * packs, INT32_MAX));
  }

  // Odd, so that the packs of one cell fall into different banks.
  MARVIN_HOST_DEVICE Index plane() const { return cells.positions | 1; }

  MARVIN_HOST_DEVICE Point corner(Index tile) const {
    const Point point = tiles.point(tile);
    return {point.item, {point.at[0], point.at[1] * kSide, point.at[2] * kSide}};
  }

#if MARVIN_HAS_WARPGROUPS
  __device__ void fetch(const StorageT* tensor, const Point& tile, unsigned buffer, int thread) const {
    const StorageT* item = tensor + tile.item * source.positions * packs * kLanes;
    for (int i = thread; i < count; i += hopper::kGroupThreads) {
      const auto [cell, pack] = packs.divide(i);
      const auto [line, dx] = cells.size[2].divide(cell);
      const auto [dz, dy] = cells.size[1].divide(line);
      const int z = tile.at[0] + dz - lead[0];
      const int y = tile.at[1] + dy - lead[1];
      const int x = tile.at[2] + dx - lead[2];
      const bool real = source.holds(0, z) & source.holds(1, y) & source.holds(2, x);
      const int offset = real ? (((z * source.size[1] + y) * source.size[2] + x) * packs + pack) * kLanes : 0;
      hopper::fetch(buffer + pack * static_cast<int>(plane()) + cell, item + offset, real);
    }
  }
#endif
};

struct Launch {
  static constexpr int kMostSteps = 224;

  Problem problem;
  Patch patch;
  AxisDivisor taps;
  int steps;  // Each takes two (pack, tap) pairs, in that order.
  unsigned patch_operands[kMostSteps];
  Operands operands;
};

#if MARVIN_HAS_WARPGROUPS

// The column of the product that makes a channel. In this order each thread ends up with whole packs.
__device__ inline int column_of(int channel) {
  return (channel & ~31) + channel % 8 / 2 * 8 + channel / 8 % 4 * 2 + channel % 2;
}

// As [pack][tap][column] packs, with zeros beyond the last pair and the last channel.
template <int kColumns>
__device__ void fetch_filters(const Launch& launch, uint4* filters) {
  const Problem& p = launch.problem;
  const int first = static_cast<int>(blockIdx.y) * kColumns;
  const int size = static_cast<int>(p.in_channels) * launch.taps;
  for (int i = threadIdx.x; i < launch.steps * 2 * kColumns; i += blockDim.x) {
    const auto [pack, tap] = launch.taps.divide(i / kColumns);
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
    if (!launch.patch.result.holds(1, point.at[1]) || !launch.patch.result.holds(2, point.at[2])) continue;
    const Index row = launch.patch.result.row(point);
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

// Where the instructions are missing it is empty, which the host can tell from its launch bounds.
template <int kColumns>
__global__ void __launch_bounds__(MARVIN_HAS_WARPGROUPS ? kMostGroups* hopper::kGroupThreads : 32)
    convolve_tiles([[maybe_unused]] const __grid_constant__ Launch launch) {
#if MARVIN_HAS_WARPGROUPS
  extern __shared__ uint4 shared[];
  const Patch& patch = launch.patch;
  const int group = __shfl_sync(0xffffffffU, threadIdx.x / hopper::kGroupThreads, 0);
  const int thread = threadIdx.x % hopper::kGroupThreads;
  const unsigned filters = hopper::pack_address(shared);
  const unsigned buffer = filters + launch.steps * 2 * kColumns + group * static_cast<int>(patch.plane()) * patch.packs;
  const StorageT* source = launch.problem.unknown == Unknown::Output ? launch.operands.x : launch.operands.y;
  const Index tiles = launch.problem.items * patch.tiles.positions;
  const Index stride = gridDim.x * (blockDim.x / hopper::kGroupThreads);
  Index tile = group * gridDim.x + blockIdx.x;
  await_inputs();

  if (tile < tiles) patch.fetch(source, patch.corner(tile), buffer, thread);
  fetch_filters<kColumns>(launch, shared);
  hopper::publish();
  __syncthreads();
  for (; tile < tiles; tile += stride) {
    hopper::Sums<kColumns> sums{};
    sums.pin();
    for (int step = 0; step < launch.steps; ++step) {
      sums.add(hopper::operand(buffer + launch.patch_operands[step], 0, patch.cells.size[2]),
               hopper::operand(filters + step * 2 * kColumns, kColumns, kSide));
    }
    sums.end();
    hopper::sync_group(group);
    if (tile + stride < tiles) patch.fetch(source, patch.corner(tile + stride), buffer, thread);
    store_tile(launch, patch.corner(tile), sums, thread);
    hopper::publish();
    hopper::sync_group(group);
  }
#endif
}

#endif

inline bool is_available(const Device& device) { return kMixedPrecision && device.properties().major == 9; }

inline bool suits(const Device& device, const Geometry& g) {
  return is_available(device) && g.groups == 1 && g.window.has_unit_stride() && !g.window.is_dilated() &&
         g.window.output.positions > 1 &&
         greater(g.in_rows() * g.in_channels, g.out_rows() * g.out_channels) <= INT32_MAX;
}

#ifdef __CUDACC__

// Lets a kernel have all of a multiprocessor's shared memory, and returns that in packs.
template <class Kernel>
Index prepare(const Device& device, Kernel kernel) {
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernel), "loading a kernel");
  if (attributes.maxThreadsPerBlock < hopper::kGroupThreads) fail("this build has no code for sm_90a");
  const auto bytes = static_cast<int>(device.properties().sharedMemPerBlockOptin);
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes), "loading a kernel");
  return bytes / Index{sizeof(uint4)};
}

#endif

// The recipe is the number of channels that a block makes.
inline Plan restore([[maybe_unused]] const Device& device, [[maybe_unused]] const Problem& problem,
                    Constraints /*constraints*/, [[maybe_unused]] const std::string& recipe) {
#ifdef __CUDACC__
  const Patch patch(problem);
  const Extent& taps = problem.window.taps;
  const Index pairs = patch.packs * taps.positions;
  const Index columns = recipe == "32" ? 32 : 64;
  const auto kernel = columns == 32 ? convolve_tiles<32> : convolve_tiles<64>;
  const Index filter_packs = round_up(pairs, 2) * columns;
  const Index room = (prepare(device, kernel) - filter_packs) / (patch.plane() * patch.packs);
  if (pairs > 2 * Launch::kMostSteps || room < 1) fail("the filters do not fit in shared memory");

  Launch launch{problem, patch, static_cast<Index>(taps.positions), static_cast<int>(divide_up(pairs, 2)), {}, {}};
  const auto start = [&](Index pair) {
    return static_cast<unsigned>(pair / taps.positions * patch.plane() +
                                 patch.cells.row(taps.point(pair % taps.positions)));
  };
  for (Index pair = 0; pair < pairs; pair += 2) {
    launch.patch_operands[pair / 2] =
        static_cast<unsigned>(hopper::operand(start(pair), start(lesser(pair + 1, pairs - 1)) - start(pair), 0));
  }
  const Index slices = divide_up(problem.result_columns(), columns);
  const Index blocks =
      std::clamp<Index>(device.properties().multiProcessorCount / slices, 1, problem.items * patch.tiles.positions);
  const Index groups = lesser<Index>(room, kMostGroups);
  const Index bytes = (filter_packs + groups * patch.plane() * patch.packs) * Index{sizeof(uint4)};
  const auto run = [=](const Queue& queue, const Operands& operands, char* /*workspace*/) {
    Launch bound = launch;
    bound.operands = operands;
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
  for (const char* columns : {"32", "64"})
    drafts.emplace_back([=, &device] { return restore(device, problem, constraints, columns); });
  return drafts;
}

inline constexpr Engine kEngine{"direct", propose, restore};

}  // namespace marvin::direct

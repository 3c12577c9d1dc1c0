// Products so small that their time is that of a few trips to memory, on Hopper. Warps share out the terms of a tile
// and load them straight into the tensor cores' registers, all at once; then they add up their sums.
#pragma once

#include "hopper.hpp"
#include "problem.hpp"

namespace marvin::small {

struct Launch {
  Window window;
  int rows;
  int columns;
  AxisDivisor packs_per_tap;
  int terms;  // In packs.
  const uint4* data;
  const StorageT* filters;
  Finish finish;
  bool weights_are_settled;
};

#if MARVIN_HAS_WARPGROUPS

// Of a 16 by 8 tile, over 32 terms. The order of the terms is free, so a thread's are one whole pack.
__device__ inline void add_product(float (&sums)[4], const uint4& upper, const uint4& lower, const uint4& filter) {
  const auto add = [&](unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0, unsigned b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32" MARVIN_FACTOR_TYPES
        ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
  };
  add(upper.x, lower.x, upper.y, lower.y, filter.x, filter.y);
  add(upper.z, lower.z, upper.w, lower.w, filter.z, filter.w);
}

// For the gradient of the input, the terms run down the columns of the filters.
template <bool kMirrored>
__device__ uint4 load_filter(const Launch& launch, int column, int pack) {
  if (column >= launch.columns || pack >= launch.terms) return {};
  if (!kMirrored) return reinterpret_cast<const uint4*>(launch.filters)[column * launch.terms + pack];
  const auto* first =
      reinterpret_cast<const unsigned short*>(launch.filters) + (pack * kLanes * launch.columns + column);
  const auto pair = [&](int lane) {
    return __byte_perm(first[lane * launch.columns], first[(lane + 1) * launch.columns], 0x5410);
  };
  return {pair(0), pair(2), pair(4), pair(6)};
}

#endif

#ifdef __CUDACC__

MARVIN_HOST_DEVICE constexpr int most_warps(int side) { return 256 / side; }

// A tile is kSide square. The blocks of a cluster, along z, share its terms too.
template <int kSide, bool kMirrored>
__global__ void __launch_bounds__(MARVIN_HAS_WARPGROUPS ? most_warps(kSide) * 32 : 32, 1)
    multiply([[maybe_unused]] const __grid_constant__ Launch launch) {
#if MARVIN_HAS_WARPGROUPS
  constexpr int kEighths = kSide / 8;
  constexpr int kInFlight = 64 / kSide;
  __shared__ __align__(16) float of_warp[most_warps(kSide)][kSide][kSide + 8];
  const Window& window = launch.window;
  const int warp = threadIdx.x / 32;
  const int warps = blockDim.x / 32;
  const int line = threadIdx.x % 32 / 4;
  const int step = 4 * warps * gridDim.z;

  // The first cell of each row's window. A row beyond the last gets one from which no tap reaches the input.
  int starts[kEighths][kAxes];
  int offsets[kEighths];
  MARVIN_UNROLL
  for (int i = 0; i < kEighths; ++i) {
    const int row = blockIdx.y * kSide + i * 8 + line;
    const Point out = window.output.point(row);
    MARVIN_UNROLL
    for (int axis = 0; axis < kAxes; ++axis) starts[i][axis] = window.start(out, axis);
    offsets[i] = static_cast<int>(window.input.row({out.item, {starts[i][0], starts[i][1], starts[i][2]}})) *
                 launch.packs_per_tap;
    if (row >= launch.rows) starts[i][0] = window.input.size[0];
  }

  // The pack of the result that this thread adds up in the end, if any.
  const int packs = launch.columns / kLanes;
  Cell result{blockIdx.y * kSide + threadIdx.x / kEighths, blockIdx.x * kEighths + threadIdx.x % kEighths, 0};
  result.index = result.row * packs + result.column;
  const bool adds = threadIdx.x < kSide * kEighths && result.row < launch.rows && result.column < packs;

  if (!launch.weights_are_settled) await_inputs();
  float sums[kEighths / 2][kEighths][4] = {};
  int first = (blockIdx.z * warps + warp) * 4;
  do {
    uint4 filters[kInFlight][kEighths];
    const uint4* sources[kInFlight][kEighths];
    MARVIN_UNROLL
    for (int round = 0; round < kInFlight; ++round) {
      const int term = first + round * step + threadIdx.x % 4;
      const auto [tap, pack] = launch.packs_per_tap.divide(term);
      const auto [tap_line, x] = window.taps.size[2].divide(tap);
      const auto [z, y] = window.taps.size[1].divide(tap_line);
      const int reach[] = {z * window.dilation[0], y * window.dilation[1], x * window.dilation[2]};
      const int offset =
          static_cast<int>(window.input.row({0, {reach[0], reach[1], reach[2]}})) * launch.packs_per_tap + pack;
      MARVIN_UNROLL
      for (int i = 0; i < kEighths; ++i) {
        filters[round][i] = load_filter<kMirrored>(launch, blockIdx.x * kSide + i * 8 + line, term);
        bool inside = term < launch.terms;
        MARVIN_UNROLL
        for (int axis = 0; axis < kAxes; ++axis) inside &= window.input.holds(axis, starts[i][axis] + reach[axis]);
        sources[round][i] = inside ? launch.data + (offsets[i] + offset) : nullptr;
      }
    }
    await_inputs();
    uint4 data[kInFlight][kEighths];
    MARVIN_UNROLL
    for (int i = 0; i < kInFlight * kEighths; ++i) {
      const uint4* source = sources[i / kEighths][i % kEighths];
      data[i / kEighths][i % kEighths] = source ? *source : uint4{};
    }
    if (adds) launch.finish.prefetch(result);
    __syncwarp();  // Keeps the compiler from putting off loads to save registers.
    MARVIN_UNROLL
    for (int round = 0; round < kInFlight; ++round) {
      MARVIN_UNROLL
      for (int i = 0; i < kEighths / 2 * kEighths; ++i) {
        const int row = i / kEighths;
        add_product(sums[row][i % kEighths], data[round][2 * row], data[round][2 * row + 1],
                    filters[round][i % kEighths]);
      }
    }
  } while ((first += kInFlight * step) < launch.terms);

  MARVIN_UNROLL
  for (int i = 0; i < kEighths * kEighths; ++i) {
    const int row = i / kEighths;
    const float* pair = &sums[row / 2][i % kEighths][row % 2 * 2];
    *reinterpret_cast<float2*>(&of_warp[warp][row * 8 + line][i % kEighths * 8 + threadIdx.x % 4 * 2]) = {pair[0],
                                                                                                          pair[1]};
  }
  __syncthreads();

  const auto sum_of = [&](int of) {
    return reinterpret_cast<Pack*>(of_warp[of][threadIdx.x / kEighths]) + threadIdx.x % kEighths;
  };
  Pack total{};
#pragma unroll 4
  for (int of = 0; adds && of < warps; ++of) total += *sum_of(of);
  if (gridDim.z > 1) {
    if (adds) *sum_of(0) = total;
    __cluster_barrier_arrive(), __cluster_barrier_wait();
#pragma unroll 7
    for (unsigned block = 1; adds && blockIdx.z == 0 && block < gridDim.z; ++block)
      total += *static_cast<Pack*>(__cluster_map_shared_rank(sum_of(0), block));
    __syncthreads();
    __cluster_barrier_arrive_relaxed();
  }
  if (adds && blockIdx.z == 0) launch.finish.store(result, total);
  if (gridDim.z > 1) __cluster_barrier_wait();  // No block may leave while its sums are being read.
#endif
}

inline Plan build(const Problem& p, Index side, Index warps, Index cluster) {
  const bool mirrored = p.unknown == Unknown::Input;
  const auto kernel = mirrored ? multiply<16, true> : side == 16 ? multiply<16, false> : multiply<32, false>;
  hopper::require(kernel);
  const auto run = [=](const Queue& queue, const Operands& operands, char* /*workspace*/) {
    const Launch launch{p.window,
                        static_cast<int>(p.result_rows()),
                        static_cast<int>(p.result_columns()),
                        (mirrored ? p.out_channels : p.in_channels) / kLanes,
                        static_cast<int>(p.depth() / kLanes),
                        reinterpret_cast<const uint4*>(mirrored ? operands.y : operands.x),
                        operands.w,
                        Finish::of(p, operands),
                        queue.weights_are_settled};
    cudaLaunchAttribute clustered{};
    clustered.id = cudaLaunchAttributeClusterDimension;
    clustered.val.clusterDim = {1, 1, static_cast<unsigned>(cluster)};
    const dim3 blocks(divide_up(launch.columns, side), divide_up(launch.rows, side), cluster);
    const cudaLaunchConfig_t configuration{blocks, dim3(warps * 32), 0, queue.stream, &clustered, cluster > 1};
    check(cudaLaunchKernelEx(&configuration, kernel, launch), "launching a kernel");
  };
  return {.run = run, .awaits_inputs = true};
}

#endif

inline std::vector<Engine::Draft> drafts([[maybe_unused]] const Device& device, [[maybe_unused]] const Problem& p) {
  std::vector<Engine::Draft> found;
#ifdef __CUDACC__
  const bool mirrored = p.unknown == Unknown::Input && p.window.is_pointwise();
  if (!hopper::is_available(device) || p.groups > 1 || (p.unknown != Unknown::Output && !mirrored) || p.flops() > 1e9 ||
      p.in_rows() * p.in_channels > INT32_MAX)
    return found;
  const Index multiprocessors = device.properties().multiProcessorCount;
  for (int side = 16; side <= (mirrored ? 16 : 32); side *= 2) {
    const Index tiles = divide_up(p.result_rows(), side) * divide_up(p.result_columns(), side);
    for (Index warps = 4; warps <= most_warps(side) && tiles <= 16 * multiprocessors; warps *= 2) {
      for (Index cluster = 1; cluster <= 8; cluster *= 2) {
        const bool idles = warps * cluster > 4 && warps * cluster * 4 * kLanes > 2 * p.depth();
        if (idles || (cluster > 1 && tiles * cluster > 3 * multiprocessors)) continue;
        found.emplace_back([=] { return build(p, side, warps, cluster); });
      }
    }
  }
#endif
  return found;
}

inline constexpr Engine kEngine = Enumerated<drafts>::named("small");

}  // namespace marvin::small

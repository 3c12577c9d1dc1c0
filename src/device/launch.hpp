// The three loops that run all arithmetic, on either processor: each cell, each row by a team, and column sums.
#pragma once

#include <bit>
#include <vector>

#include "../base/threads.hpp"
#include "device.hpp"
#include "views.hpp"

namespace marvin {

inline constexpr int kBlockThreads = 256;

// The extent of a loop. Neighbouring columns should be neighbours in memory.
struct Grid {
  Index rows;
  Index columns = 1;

  Index count() const { return rows * columns; }
};

struct Cell {
  Index row;
  Index column;
  Index index;  // row * columns + column

  MARVIN_HOST_DEVICE operator Index() const { return index; }
};

// The threads that share one row: `for (Index c = team.member; c < columns; c += team.size)`. On the CPU, one.
struct Team {
  Index row;
  int member = 0;
  int size = 1;

  // Every member must call these, and every member gets the result.
  template <class T>
  MARVIN_HOST_DEVICE T sum(T value) const {
    return combined(value, [](T a, T b) { return a + b; });
  }

  template <class T>
  MARVIN_HOST_DEVICE T max(T value) const {
    return combined(value, [](T a, T b) { return greater(a, b); });
  }

  // A team is part of a warp, or a whole block.
  template <class T, class Combine>
  MARVIN_HOST_DEVICE T combined(T value, [[maybe_unused]] Combine combine) const {
#ifdef __CUDA_ARCH__
    const int in_warp = lesser(size, 32);
    const unsigned members = 0xffffffffU >> (32 - in_warp) << (threadIdx.x % 32 - member % 32);
    for (int distance = in_warp / 2; distance > 0; distance /= 2)
      value = combine(value, __shfl_xor_sync(members, value, distance));
    if (size <= 32) return value;
    __shared__ T of_warp[kBlockThreads / 32];
    __syncthreads();
    if (member % 32 == 0) of_warp[member / 32] = value;
    __syncthreads();
    value = of_warp[0];
    for (int warp = 1; warp < kBlockThreads / 32; ++warp) value = combine(value, of_warp[warp]);
#endif
    return value;
  }
};

template <class Total>
struct Summed {
  Index column;
  Total total;
};

inline constexpr int kSumBlocksAtOnce = 4;  // On one multiprocessor.
inline constexpr Index kCellsPerThreadTask = 4096;

// How column sums are shared out: a block takes `width` columns and every `chunks`-th band of rows.
struct SumPlan {
  Grid grid;
  int width;
  Index tiles;
  Index chunks;

  SumPlan(Grid extent, const Device& device) : grid(extent) {
    constexpr Index kWidest = 16;
    constexpr Index kFewestRowsPerThread = 4;
    width = static_cast<int>(std::bit_ceil(static_cast<std::uint64_t>(lesser(grid.columns, kWidest))));
    if (grid.columns % width != 0 && grid.columns > kWidest) width /= 2;
    tiles = divide_up(grid.columns, width);
    // On the CPU the count must not depend on the machine, or neither would the rounding.
    const Index blocks = device.is_gpu() ? kSumBlocksAtOnce * device.properties().multiProcessorCount : 32;
    const Index most_useful = divide_up(grid.rows, kBlockThreads / width * kFewestRowsPerThread);
    chunks = greater<Index>(1, lesser(most_useful, blocks / tiles));
  }

  Index blocks() const { return tiles * chunks; }
};

#ifdef __CUDACC__

// Lets the next kernel in a graph start up while this one runs. It waits here until its own inputs are complete.
__device__ inline void await_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ inline Index thread_index() { return Index{blockIdx.x} * kBlockThreads + threadIdx.x; }

template <class Kernel>
__global__ void __launch_bounds__(kBlockThreads)
    each_kernel(Index count, Divisor columns, const __grid_constant__ Kernel kernel) {
  const Index index = thread_index();
  const auto [row, column] = columns.divide(index);
  await_inputs();
  if (index < count) kernel(Cell{row, column, index});
}

template <class Kernel>
__global__ void __launch_bounds__(kBlockThreads)
    team_kernel(Index rows, int shift, const __grid_constant__ Kernel kernel) {
  const Team team{thread_index() >> shift, static_cast<int>(threadIdx.x) & ((1 << shift) - 1), 1 << shift};
  await_inputs();
  if (team.row < rows) kernel(team);
}

// Adds up the threads of a block that have the same column. The first `width` threads get the totals.
template <class T, int kCount>
__device__ void add_across_block(Lanes<T, kCount>& total, int width) {
  constexpr int kWarps = kBlockThreads / 32;
  __shared__ Lanes<T, kCount> of_warp[kWarps][16];
  for (int distance = 16; distance >= width; distance /= 2) {
    MARVIN_UNROLL
    for (int i = 0; i < kCount; ++i) total[i] += __shfl_xor_sync(0xffffffffU, total[i], distance);
  }
  if (static_cast<int>(threadIdx.x % 32) < width) of_warp[threadIdx.x / 32][threadIdx.x % 32] = total;
  __syncthreads();
  if (static_cast<int>(threadIdx.x) >= width) return;
  for (int warp = 1; warp < kWarps; ++warp) total += of_warp[warp][threadIdx.x];
}

// Of each group of blocks, the one that ends last adds the others' sums, in a fixed order, so the result is repeatable.
// kInFlight terms are computed with no branch between them, so that their loads overlap.
template <int kInFlight, class Term, class Finish, class Total>
__global__ void __launch_bounds__(kBlockThreads, kSumBlocksAtOnce)
    sum_kernel(SumPlan plan, Total* partials, unsigned* arrivals, const __grid_constant__ Term term,
               const __grid_constant__ Finish finish) {
  const int depth = kBlockThreads / plan.width;
  const int level = static_cast<int>(threadIdx.x) / plan.width;
  const Index column = Index{blockIdx.x} * plan.width + threadIdx.x % plan.width;
  const bool inside = column < plan.grid.columns;
  await_inputs();

  // From the last row up: that end is still in the cache, and the next pass starts at the other.
  const Index step = plan.chunks * depth;
  const auto term_of = [&](Index row) { return term(Cell{row, column, row * plan.grid.columns + column}); };
  Index row = inside ? plan.grid.rows - 1 - (Index{blockIdx.y} * depth + level) : -1;
  Total total{};
  for (; row >= (kInFlight - 1) * step; row -= kInFlight * step) {
    MARVIN_UNROLL
    for (int i = 0; i < kInFlight; ++i) total += term_of(row - i * step);
  }
#pragma unroll 1
  for (; kInFlight > 1 && row >= 0; row -= step) total += term_of(row);
  add_across_block(total, plan.width);

  // Groups join groups of groups. Each thread reads just two sums, as a long loop here would idle the whole card.
  const auto chunks = static_cast<int>(plan.chunks);
  for (int round = 0, spacing = 1, own = blockIdx.y; spacing < chunks; ++round, spacing *= 2 * depth) {
    const int first = own & -(spacing * 2 * depth);
    const unsigned others = lesser(2 * depth, (chunks - first - 1) / spacing + 1) - 1;
    if (others == 0) continue;
    if (inside && level == 0) partials[own * plan.grid.columns + column] = total;
    if (threadIdx.x < 32) __threadfence(), __syncwarp();
    unsigned* arrived = &arrivals[Index{blockIdx.x} * chunks + first + round];
    if (!__syncthreads_or(threadIdx.x == 0 && atomicInc(arrived, others) == others)) return;
    __threadfence();
    const auto partial = [&](unsigned member) {
      return inside && member <= others ? partials[(first + member * spacing) * plan.grid.columns + column] : Total{};
    };
    total = partial(level);
    total += partial(level + depth);
    add_across_block(total, plan.width);
    own = first;
  }
  if (inside && level == 0) finish(Summed<Total>{column, total});
}

inline unsigned blocks_for(Index threads) { return static_cast<unsigned>(divide_up(threads, kBlockThreads)); }
inline void check_launch() { check(cudaGetLastError(), "launching a kernel"); }

#endif

// Calls kernel(Cell) for every cell.
template <class Kernel>
void launch_each([[maybe_unused]] const Queue& queue, Grid grid, const Kernel& kernel) {
#ifdef __CUDACC__
  if (queue.device->is_gpu()) {
    each_kernel<<<blocks_for(grid.count()), kBlockThreads, 0, queue.stream>>>(grid.count(), grid.columns, kernel);
    return check_launch();
  }
#endif
  parallel_for(grid.count(), kCellsPerThreadTask, [&](Index begin, Index end) {
    for (Cell cell{begin / grid.columns, begin % grid.columns, begin}; cell.index != end; ++cell.index) {
      kernel(cell);
      if (++cell.column == grid.columns) ++cell.row, cell.column = 0;
    }
  });
}

// Calls kernel(Team) for every row, with a team whose size suits the number of columns.
template <class Kernel>
void launch_teams([[maybe_unused]] const Queue& queue, Grid grid, const Kernel& kernel) {
#ifdef __CUDACC__
  if (queue.device->is_gpu()) {
    constexpr Index kEnoughThreads = 1 << 17;
    int shift = 0;
    while (shift < 5 && (1 << shift) < grid.columns && (grid.rows << shift) < kEnoughThreads) ++shift;
    if (grid.columns >= kBlockThreads && grid.rows * kBlockThreads <= kEnoughThreads)
      shift = std::countr_zero(unsigned{kBlockThreads});
    team_kernel<<<blocks_for(grid.rows << shift), kBlockThreads, 0, queue.stream>>>(grid.rows, shift, kernel);
    return check_launch();
  }
#endif
  parallel_for(grid.rows, kCellsPerThreadTask / grid.columns, [&](Index begin, Index end) {
    for (Index row = begin; row < end; ++row) kernel(Team{row});
  });
}

// Adds term(Cell), which returns Lanes, down each column, then calls finish(Summed).
// `partials` holds chunks * columns totals. `arrivals` holds a zero per block, and is left so.
template <int kInFlight = 1, class Term, class Finish, class Total>
void launch_sums([[maybe_unused]] const Queue& queue, const SumPlan& plan, Total* partials,
                 [[maybe_unused]] unsigned* arrivals, const Term& term, const Finish& finish) {
#ifdef __CUDACC__
  if (queue.device->is_gpu()) {
    const dim3 blocks(static_cast<unsigned>(plan.tiles), static_cast<unsigned>(plan.chunks));
    sum_kernel<kInFlight><<<blocks, kBlockThreads, 0, queue.stream>>>(plan, partials, arrivals, term, finish);
    return check_launch();
  }
#endif
  constexpr Index kRowsPerSubtotal = 256;  // Adding millions of terms to one float would lose the later ones.
  const Index rows = plan.grid.rows;
  const Index columns = plan.grid.columns;
  const Index chunk_rows = divide_up(rows, plan.chunks);
  parallel_for(plan.chunks * columns, kCellsPerThreadTask / chunk_rows, [&](Index begin, Index end) {
    for (Index task = begin; task < end; ++task) {
      const Index column = task % columns;
      const Index stop = lesser(rows, (task / columns + 1) * chunk_rows);
      partials[task] = {};
      for (Index first = task / columns * chunk_rows; first < stop; first += kRowsPerSubtotal) {
        Total subtotal{};
        for (Index row = first; row < lesser(stop, first + kRowsPerSubtotal); ++row) {
          subtotal += term(Cell{row, column, row * columns + column});
        }
        partials[task] += subtotal;
      }
    }
  });
  for (Index column = 0; column < columns; ++column) {
    for (Index chunk = 1; chunk < plan.chunks; ++chunk) partials[column] += partials[chunk * columns + column];
    finish(Summed<Total>{column, partials[column]});
  }
}

}  // namespace marvin

// Our own convolution for Hopper, for layers with few channels, where cuDNN reads the input again for every tap.
// The filters stay in shared memory. Each warpgroup works through tiles of its own, a slice to a turn, and has a
// further warp that fetches its patches and works out its addresses.
#pragma once

#include "../device/maximum.hpp"
#include "patch.hpp"

namespace marvin::direct {

inline constexpr int kMostGroups = 4;
inline constexpr int kMostBuffers = 4;
inline constexpr int kThreadsPerGroup = hopper::kGroupThreads + 32;

// The result, pooled or not. Distances count packs.
struct Target {
  int size[kAxes];
  unsigned item;
  unsigned stride[kAxes];

  // `pitch` is the packs of one cell. A transposed convolution writes `spread` cells for each position.
  static Target of(const Extent& extent, Index pitch, const Shape& spread) {
    Target target{};
    for (int axis = kAxes - 1; axis >= 0; --axis) {
      target.size[axis] = extent.size[axis];
      target.stride[axis] = static_cast<unsigned>(pitch * spread[axis]);
      pitch *= extent.size[axis] * spread[axis];
    }
    target.item = static_cast<unsigned>(pitch);
    return target;
  }
};

struct Launch {
  static constexpr int kMostSteps = 224;

  Patch patch;
  int patch_size;
  int patch_count;
  std::uint64_t patch_layout;

  Tiling tiling;
  AxisDivisor turns_per_tile;
  int groups;   // Any further ones only help to fetch the filters.
  int buffers;  // Of each.

  // The sum runs over taps, and the packs of each. A step takes two packs.
  const StorageT* filters;
  bool weights_are_settled;
  bool mirrored;
  int in_channels;
  int out_channels;
  int taps;
  AxisDivisor packs_per_tap;  // Even, or 1.
  int steps;
  int filter_packs;
  unsigned patch_operands[kMostSteps];

  Finish finish;
  Target target;
  int packs;          // Made for each position.
  AxisDivisor pitch;  // Of a cell of the result.
  Window spread;      // The cells that a transposed convolution makes for each position.
  int pool_depth;
  WinnersOf<std::uint8_t>* winners;
};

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

// Where the result of one turn goes.
struct alignas(16) Destination {
  unsigned first;
  int lines;  // From there to the result's end. None if the turn completes no slice.
  int cells;
  int slice;  // Of a pooling window.

  // `corner` is before pooling.
  static __device__ Destination of(const Launch& launch, const Corner& corner, bool completes) {
    const Target& target = launch.target;
    const int deep = launch.pool_depth > 1;
    const int wide = launch.pool_depth > 0;
    const Corner at{corner.item, corner.z >> deep, corner.y >> wide, corner.x >> wide};
    return {at.item * target.item + at.z * target.stride[0] + at.y * target.stride[1] + at.x * target.stride[2],
            completes && at.z < target.size[0] ? target.size[1] - at.y : 0, target.size[2] - at.x, corner.z & deep};
  }
};

// A thread has one pack of every 32 columns, at two positions of a slice, one above the other.
template <int kColumns>
class Writer {
 public:
  __device__ Writer(const Launch& launch, int thread) : launch_(launch) {
    const int pools = launch.pool_depth > 0;
    const int x = thread % 32 / 4;
    y_ = hopper::kept(thread / 32 * 2 >> pools);
    MARVIN_UNROLL
    for (int block = 0; block < kBlocks; ++block) {
      const int made = (blockIdx.y * kColumns + block * 32) / kLanes + thread % 4;
      const auto [cell, column] = launch.pitch.divide(made < launch.packs ? made : 0);
      const auto cells_on = static_cast<int>(launch.spread.input.row(launch.spread.taps.point(cell)));
      x_[block] = hopper::kept(made < launch.packs && (x & pools) == 0 ? x >> pools : INT32_MAX);
      offsets_[block] = hopper::kept(y_ * launch.target.stride[1] + (x >> pools) * launch.target.stride[2] +
                                     cells_on * launch.pitch + column);
      columns_[block] = column;
    }
  }

  __device__ void load_bias() {
    MARVIN_UNROLL
    for (int block = 0; block < kBlocks; ++block)
      bias_[block] = launch_.finish.bias ? load_pack(launch_.finish.bias, columns_[block]) : Pack{};
  }

  __device__ void restart(float* sums) const {
    MARVIN_UNROLL
    for (int i = 0; i < kPacks; ++i) MARVIN_EACH_LANE(lane) sums[sum_of(i, lane)] = bias_[i / 2][lane];
  }

  __device__ void prefetch(const Destination& to) const {
    const Finish& finish = launch_.finish;
    const StorageT* operand = finish.gate ? finish.gate : finish.addend ? finish.addend : finish.earlier;
    MARVIN_UNROLL
    for (int i = 0; operand && i < kPacks; ++i) marvin::prefetch(operand, pack(to, i));
  }

  __device__ void write(const Destination& to, const float* sums) {
    Pack values[kPacks];
    unsigned packs[kPacks];
    MARVIN_UNROLL
    for (int i = 0; i < kPacks; ++i) {
      MARVIN_EACH_LANE(lane) values[i][lane] = sums[sum_of(i, lane)];
      packs[i] = pack(to, i);
    }
    Finish finish = launch_.finish;
    finish.bias = nullptr;  // The sums started from it.
    finish.apply(values, packs, packs);
    if (launch_.pool_depth > 0) return pool(to, values);
    MARVIN_UNROLL
    for (int i = 0; i < kPacks; ++i) {
      if (is_inside(to, i)) store_pack(finish.result, packs[i], values[i]);
    }
  }

 private:
  static constexpr int kBlocks = kColumns / 32;
  static constexpr int kPacks = 2 * kBlocks;

  static constexpr __device__ int sum_of(int i, int lane) { return i / 2 * 16 + lane / 2 * 4 + i % 2 * 2 + lane % 2; }
  __device__ bool is_inside(const Destination& to, int i) const {
    return y_ + i % 2 < to.lines && x_[i / 2] < to.cells;
  }
  __device__ unsigned pack(const Destination& to, int i) const {
    return is_inside(to, i) ? to.first + offsets_[i / 2] + i % 2 * launch_.target.stride[1] : 0;
  }

  // The other half of a window is with the thread four lanes on.
  __device__ void pool(const Destination& to, const Pack* values) {
    MARVIN_UNROLL
    for (int i = 0; i < kPacks; ++i) {
      Maximum<std::uint8_t>& maximum = maxima_[i / 2];
      StoredPack<StorageT> stored = StoredPack<StorageT>::of(values[i]);
      const int tap = 1 + to.slice * 4 + i % 2 * 2;
      i % 2 == 0 && to.slice == 0 ? maximum.start(stored, tap) : maximum.take(stored, tap);
      for (unsigned* word : {&stored.words->x, &stored.words->y, &stored.words->z, &stored.words->w})
        *word = __shfl_down_sync(0xffffffffU, *word, 4);
      maximum.take(stored, tap + 1);
    }
    MARVIN_UNROLL
    for (int i = 0; i < kPacks; i += 2) {
      if (to.slice < launch_.pool_depth - 1 || !is_inside(to, i)) continue;
      PackOut{launch_.finish.result}.put(pack(to, i), maxima_[i / 2].stored());
      if (launch_.winners)
        launch_.winners[pack(to, i)] = maxima_[i / 2].winners(launch_.finish.rectifier != Rectifier::None);
    }
  }

  const Launch& launch_;
  int y_;
  int x_[kBlocks];  // Beyond any result if the thread has nothing to write.
  int columns_[kBlocks];
  unsigned offsets_[kBlocks];
  Pack bias_[kBlocks];
  Maximum<std::uint8_t> maxima_[kBlocks];
};

template <int kCount, int kWidth>
__device__ void add_steps(hopper::Sums<kWidth>& sums, const Launch& launch, unsigned patch, unsigned filters,
                          int first) {
  constexpr std::uint64_t kFilterLayout = hopper::along_packs(8, 0, 64);
  filters += first / 4U * kWidth * 8 + first % 4U * 2;
  hopper::begin_products();
  MARVIN_UNROLL
  for (int i = 0; i < kCount; ++i) {
    sums.add(launch.patch_layout >> 32 << 32 | (patch + launch.patch_operands[first + i]),
             kFilterLayout | (filters + i / 4 * kWidth * 8 + i % 4 * 2));
  }
  hopper::commit();
}

#endif

#ifdef __CUDACC__

template <int kColumns, int kSlices>
__global__ void __launch_bounds__(MARVIN_HAS_WARPGROUPS ? kMostGroups* kThreadsPerGroup : 32, 1)
    convolve_tiles([[maybe_unused]] const __grid_constant__ Launch launch) {
#if MARVIN_HAS_WARPGROUPS
  constexpr int kWidth = kColumns * kSlices;
  const int warp = __shfl_sync(0xffffffffU, threadIdx.x / 32, 0);
  const int first_fetcher = blockDim.x / kThreadsPerGroup * 4;
  const int group = warp < first_fetcher ? warp / 4 : warp - first_fetcher;
  const unsigned filters = hopper::pack_address(hopper::shared_memory()) + hopper::kAlignment;
  const unsigned patches = filters + launch.filter_packs + group * launch.buffers * launch.patch_size;
  auto* destinations =
      reinterpret_cast<Destination*>(hopper::shared_memory()) + (2 * kMostGroups + group) * kMostBuffers;
  hopper::Ring ring(2 * kMostBuffers * group, launch.buffers);
  const int first_tile = group < launch.groups ? group * gridDim.x + blockIdx.x : launch.tiling.count;
  const int workers = launch.groups * gridDim.x;

  if (warp >= first_fetcher) ring.initialise(4), launch.patch.prefetch_map();
  Writer<kColumns> writer(launch, threadIdx.x % hopper::kGroupThreads);
  if (!launch.weights_are_settled) await_inputs();
  fetch_filters<kColumns, kSlices>(launch, hopper::shared_memory() + hopper::kAlignment);
  hopper::publish();
  __syncthreads();

  if (warp >= first_fetcher) {
    for (int tile = first_tile; threadIdx.x % 32 == 0 && tile < launch.tiling.count; tile += workers) {
      Corner corner = launch.tiling.corner(tile);
      for (int turn = 0; turn < launch.turns_per_tile; ++turn, ++corner.z, ring.advance()) {
        const Corner oldest{corner.item, corner.z - (kSlices - 1), corner.y, corner.x};
        const Destination destination = Destination::of(launch, oldest, turn >= kSlices - 1);
        ring.await_empty();
        destinations[ring.stage] = destination;
        ring.filled().expect(launch.patch_count);
        if (ring.round == 0) await_inputs();
        launch.patch.fetch(corner, 0, patches + ring.stage * launch.patch_size, ring.filled());
      }
    }
    return;
  }

  int turns = (launch.tiling.count - first_tile + workers - 1) / workers * launch.turns_per_tile;
  await_inputs();
  writer.load_bias();
  hopper::Sums<kWidth> sums{};
  for (; turns > 0; --turns, ring.advance()) {
    constexpr int kOlder = (kWidth - kColumns) / 2;
    MARVIN_UNROLL
    for (int i = 0; i < kOlder; ++i) sums.at[i] = sums.at[i + kColumns / 2];
    writer.restart(sums.at + kOlder);
    const unsigned patch = patches + ring.stage * launch.patch_size;
    ring.await_full();
    sums.pin();
    int step = 0;
#pragma unroll 1
    for (; step + 8 <= launch.steps; step += 8) add_steps<8>(sums, launch, patch, filters, step);
    if (launch.steps & 4) add_steps<4>(sums, launch, patch, filters, launch.steps & -8);
    if (launch.steps & 2) add_steps<2>(sums, launch, patch, filters, launch.steps & -4);
    if (launch.steps & 1) add_steps<1>(sums, launch, patch, filters, launch.steps & -2);
    const Destination destination = destinations[ring.stage];
    writer.prefetch(destination);
    hopper::await_products();
    sums.pin();
    __syncwarp();
    if (threadIdx.x % 32 == 0) ring.emptied().arrive();
    if (destination.lines > 0) writer.write(destination, sums.at);
  }
#endif
}

#endif

}  // namespace marvin::direct

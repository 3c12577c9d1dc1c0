// The part of a tensor that a tile of 8 by 8 positions reads, laid out in shared memory for the tensor cores.
// It is fetched once, and each tap of a filter is then only another starting address.
#pragma once

#include <cudaTypedefs.h>

#include "hopper.hpp"
#include "problem.hpp"

namespace marvin::direct {

inline constexpr int kSide = 8;

// With three taps in depth, one product serves three slices of the output at once. A product of 96 columns keeps the
// tensor cores busy, where three of 32 wait for shared memory.
inline constexpr int kStacked = 3;

inline bool suits(const Device& device, const Geometry& g) {
  return hopper::is_available(device) && g.groups == 1 && g.window.has_unit_stride() && !g.window.is_dilated() &&
         g.out_rows() >= kSide * kSide && g.window.taps.positions * greater(g.in_channels, g.out_channels) <= 1 << 14 &&
         greater(g.in_rows() * g.in_channels, g.out_rows() * g.out_channels) <= INT32_MAX;
}

// Where no position has neighbours, all can be lined up to fill whole tiles.
inline Problem in_whole_tiles(Problem p) {
  if (!p.window.is_pointwise() || p.out_rows() % kSide != 0 || p.epilogue.pool_depth > 0) return p;
  const Extent lines({p.out_rows() / kSide, kSide});
  p.window = {lines, lines, Extent()};
  p.items = 1;
  return p;
}

struct Corner {
  int item;
  int z;
  int y;
  int x;
};

// Tiles of `depth` by 8 by 8 positions.
struct Tiling {
  AxisDivisor along[kAxes];
  int depth = 1;
  int count = 0;

  Tiling() = default;
  Tiling(const Shape& size, Index items, Index slices)
      : along{divide_up(size[0], slices), divide_up(size[1], kSide), divide_up(size[2], kSide)},
        depth(static_cast<int>(slices)),
        count(static_cast<int>(items) * along[0] * along[1] * along[2]) {}

  MARVIN_HOST_DEVICE Corner corner(int tile) const {
    const auto [line, x] = along[2].divide(tile);
    const auto [slab, y] = along[1].divide(line);
    const auto [item, z] = along[0].divide(slab);
    return {item, z * depth, y * kSide, x * kSide};
  }
};

// Planes of cells, each cell with `width` of its packs, and zeros beyond the last. Addresses and sizes count packs.
struct Patch {
  CUtensorMap map{};
  Extent source;
  Index channels = 0;
  Extent cells;
  int lead[kAxes] = {};  // How far before its tile it starts.
  int width = 1;
  int planes = 0;
  int plane = 0;
  bool by_lines = false;  // The copy engine's time goes by rows, so cells of one pack are fetched a line at a time.

  Patch() = default;
  Patch(const Extent& tensor, Index all_channels, Index fetched_packs, const Shape& reach)
      : source(tensor),
        channels(all_channels),
        cells({reach[0], reach[1] + kSide - 1, reach[2] + kSide - 1}),
        width(fetched_packs <= 8            ? std::bit_ceil<unsigned>(fetched_packs)
              : (fetched_packs - 1) % 8 < 4 ? 4
                                            : 8),
        planes(static_cast<int>(divide_up(fetched_packs, width))),
        plane(static_cast<int>(round_up(cells.positions, 8) * width)),
        by_lines(channels == kLanes && width == 1 && cells.size[2] * kLanes <= 256) {}

  int size() const { return static_cast<int>(round_up(Index{plane} * planes, hopper::kAlignment)); }
  int count() const { return static_cast<int>(cells.positions) * planes * width; }
  int line() const { return cells.size[2] * width; }
  int slice() const { return cells.size[1] * line(); }
  unsigned start(Index pack, const Point& tap) const {
    return static_cast<unsigned>(pack / width * plane + cells.row(tap) * width + pack % width);
  }

  // Describes the tensor to the copy engine, which fills what lies outside it with zeros.
  void point_at(StorageT* tensor, Index items) {
    constexpr int kRank = kAxes + 2;
    void* encode = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &encode, 12000, cudaEnableDefault),
          "asking the driver for tensor maps");
    Shape sizes{channels, source.size[2], source.size[1], source.size[0], items};
    Shape box{Index{width} * kLanes, cells.size[2], cells.size[1], cells.size[0], 1};
    if (by_lines) sizes[0] *= std::exchange(sizes[1], 1), box[0] *= std::exchange(box[1], 1);
    const std::vector<cuuint64_t> tensor_sizes(sizes.begin(), sizes.end());
    const std::vector<cuuint32_t> box_sizes(box.begin(), box.end());
    const std::vector<cuuint32_t> steps(kRank, 1);
    std::vector<cuuint64_t> strides(kRank);
    std::inclusive_scan(tensor_sizes.begin(), tensor_sizes.end(), strides.begin(), std::multiplies(), sizeof(StorageT));
    const auto swizzle =
        static_cast<CUtensorMapSwizzle>(std::countr_zero(static_cast<unsigned>(width)));  // None, 32, 64 or 128 bytes.
    if (!encode || reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(encode)(
                       &map, CU_TENSOR_MAP_DATA_TYPE_UINT16, kRank, tensor, tensor_sizes.data(), strides.data(),
                       box_sizes.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                       CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) != CUDA_SUCCESS) {
      fail("the copy engine cannot fetch patches of ", box);
    }
  }

#if MARVIN_HAS_WARPGROUPS
  __device__ void prefetch_map() const { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

  // One thread calls this.
  __device__ void fetch(const Corner& tile, int first_channel, unsigned buffer, hopper::Arrival arrival) const {
    const int x = tile.x - lead[2];
#pragma unroll 1
    for (int i = 0; i < planes; ++i) {
      asm volatile(
          "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4, %5, "
          "%6}], [%7];"
          :
          : "r"((buffer + i * plane) * 16), "l"(&map), "r"(by_lines ? x * kLanes : first_channel + i * width * kLanes),
            "r"(by_lines ? 0 : x), "r"(tile.y - lead[1]), "r"(tile.z - lead[0]), "r"(tile.item), "r"(arrival.address)
          : "memory");
    }
  }
#endif
};

}  // namespace marvin::direct

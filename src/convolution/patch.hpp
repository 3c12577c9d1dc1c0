// The part of a tensor that a tile of 8 by 8 positions reads, laid out in shared memory for the tensor cores.
// It is fetched once, and each tap of a filter is then only another starting address.
#pragma once

#include <cudaTypedefs.h>

#include "hopper.hpp"
#include "problem.hpp"

namespace marvin::direct {

inline constexpr int kSide = 8;

inline bool is_available(const Device& device) { return kMixedPrecision && device.properties().major == 9; }

inline bool suits(const Device& device, const Geometry& g) {
  return is_available(device) && g.groups == 1 && g.window.has_unit_stride() && !g.window.is_dilated() &&
         g.window.output.positions > 1 && g.window.taps.positions * greater(g.in_channels, g.out_channels) <= 1 << 14 &&
         greater(g.in_rows() * g.in_channels, g.out_rows() * g.out_channels) <= INT32_MAX;
}

struct Tiling {
  Extent covered;
  Extent tiles;
  Index count = 0;

  Tiling() = default;
  Tiling(const Extent& extent, Index items)
      : covered(extent),
        tiles({extent.size[0], divide_up(extent.size[1], kSide), divide_up(extent.size[2], kSide)}),
        count(items * tiles.positions) {}

  MARVIN_HOST_DEVICE Point corner(Index tile) const {
    const Point point = tiles.point(tile);
    return {point.item, {point.at[0], point.at[1] * kSide, point.at[2] * kSide}};
  }
};

// Planes of cells, each cell with `width` of its packs. Addresses and sizes count packs.
struct Patch {
  CUtensorMap map{};
  Extent source;
  Index channels = 0;
  Extent cells;
  int lead[kAxes] = {};  // How far before its tile it starts.
  AxisDivisor width;
  int planes = 0;
  int plane = 0;
  int packs = 0;  // Of one cell, in all planes.

  Patch() = default;
  Patch(const Extent& tensor, Index all_channels, Index fetched_channels, const Extent& taps)
      : source(tensor),
        channels(all_channels),
        cells({taps.size[0], taps.size[1] + kSide - 1, taps.size[2] + kSide - 1}),
        width(std::gcd(fetched_channels / kLanes, 8)),
        planes(static_cast<int>(fetched_channels / kLanes / width)),
        plane(static_cast<int>(round_up(cells.positions, 8) * width)),
        packs(planes * width) {}

  MARVIN_HOST_DEVICE int size() const { return (plane * planes + hopper::kAlignment - 1) & -hopper::kAlignment; }
  MARVIN_HOST_DEVICE int count() const { return static_cast<int>(cells.positions) * packs; }
  MARVIN_HOST_DEVICE int line() const { return cells.size[2] * width; }
  unsigned start(Index plane_index, const Point& tap) const {
    return static_cast<unsigned>(plane_index * plane + cells.row(tap) * width);
  }

  // Describes the tensor to the copy engine, which fills what lies outside it with zeros.
  void point_at(StorageT* tensor, Index items) {
    constexpr int kRank = kAxes + 2;
    void* encode = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &encode, 12000, cudaEnableDefault),
          "asking the driver for tensor maps");
    const Shape sizes{channels, source.size[2], source.size[1], source.size[0], items};
    const Shape box{Index{width} * kLanes, cells.size[2], cells.size[1], cells.size[0], 1};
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
  // One thread calls this.
  __device__ void fetch(const Point& tile, int first_channel, unsigned buffer, hopper::Arrival arrival) const {
    for (int i = 0; i < planes; ++i) {
      asm volatile(
          "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4, %5, "
          "%6}], [%7];"
          :
          : "r"((buffer + i * plane) * 16), "l"(&map), "r"(first_channel + i * width * kLanes),
            "r"(tile.at[2] - lead[2]), "r"(tile.at[1] - lead[1]), "r"(tile.at[0] - lead[0]),
            "r"(static_cast<int>(tile.item)), "r"(arrival.address)
          : "memory");
    }
  }
#endif
};

}  // namespace marvin::direct

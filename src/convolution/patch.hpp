// The part of a tensor that a tile of 8 by 8 positions reads, laid out in shared memory for the tensor cores.
// It is fetched once, and each tap of a filter is then only another starting address.
#pragma once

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
  Extent source;
  int source_packs = 0;
  Extent cells;
  int lead[kAxes] = {};  // How far before its tile it starts.
  AxisDivisor packs;
  AxisDivisor width;
  int plane = 0;
  int count = 0;

  Patch() = default;
  Patch(const Extent& tensor, Index channels, Index fetched_channels, const Extent& taps)
      : source(tensor),
        source_packs(static_cast<int>(channels / kLanes)),
        cells({taps.size[0], taps.size[1] + kSide - 1, taps.size[2] + kSide - 1}),
        packs(fetched_channels / kLanes),
        width(std::gcd<int>(packs, 8)),
        plane(static_cast<int>(cells.positions | 1) * width),  // Odd, so that planes start in different banks.
        count(static_cast<int>(cells.positions * packs)) {}

  int planes() const { return packs / width; }
  MARVIN_HOST_DEVICE int size() const { return static_cast<int>(round_up(Index{plane} * (packs / width), 8)); }
  MARVIN_HOST_DEVICE int line() const { return cells.size[2] * width; }
  unsigned start(Index plane_index, const Point& tap) const {
    return static_cast<unsigned>(plane_index * plane + cells.row(tap) * width);
  }

#if MARVIN_HAS_WARPGROUPS
  // Zeros stand for what lies outside the tensor.
  __device__ void fetch(const StorageT* tensor, const Point& tile, int first_pack, unsigned buffer, int thread,
                        int threads) const {
    const uint4* item = reinterpret_cast<const uint4*>(tensor) + tile.item * source.positions * source_packs;
    for (int i = thread; i < count; i += threads) {
      const auto [cell, pack] = packs.divide(i);
      const auto [row, dx] = cells.size[2].divide(cell);
      const auto [dz, dy] = cells.size[1].divide(row);
      const auto [plane_index, in_cell] = width.divide(pack);
      const int z = tile.at[0] - lead[0] + dz;
      const int y = tile.at[1] - lead[1] + dy;
      const int x = tile.at[2] - lead[2] + dx;
      const bool real =
          source.holds(0, z) & source.holds(1, y) & source.holds(2, x) & (first_pack + pack < source_packs);
      const int offset = real ? ((z * source.size[1] + y) * source.size[2] + x) * source_packs + first_pack + pack : 0;
      hopper::fetch(hopper::swizzled(buffer + plane_index * plane + cell * width + in_cell, width), item + offset,
                    real);
    }
  }
#endif
};

}  // namespace marvin::direct

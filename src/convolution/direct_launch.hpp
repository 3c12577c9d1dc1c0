// What a launch of the direct kernel is told.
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

}  // namespace marvin::direct

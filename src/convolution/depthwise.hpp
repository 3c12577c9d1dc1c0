// The input's gradient in a depthwise convolution of stride 2, where cuDNN is six times off the speed of memory.
#pragma once

#include "problem.hpp"

namespace marvin::depthwise {

inline constexpr int kDown = 1;    // The axis of a strip: the cells that one thread computes.
inline constexpr int kStride = 2;  // Along it.
inline constexpr int kStrip = 4;   // Its windows overlap in registers, and those of its neighbours in the cache.

// From [channel, tap] to [tap, channel].
struct TransposeKernel {
  const StorageT* filters;
  StorageT* by_tap;
  Index taps;

  MARVIN_HOST_DEVICE void operator()(Cell cell) const {
    Pack weights;
    MARVIN_EACH_LANE(lane) weights[lane] = widen(filters[(cell.column * kLanes + lane) * taps + cell.row]);
    store_pack(by_tap, cell, weights);
  }
};

// kTaps lie along the strip. Strips start in the padding, so that in all of them the same taps meet the same cells.
template <int kTaps>
struct StripKernel {
  static constexpr int kLead = (kTaps - 1) / kStride;
  static constexpr int kSources = kLead + kStrip / kStride;

  Window across;  // With a single tap along the strip.
  Extent strips;
  int padding;
  int packs;
  PackIn dy{};
  PackIn by_tap{};
  Finish finish{};

  explicit StripKernel(const Problem& problem)
      : across(problem.window), padding(across.padding[kDown]), packs(static_cast<int>(problem.in_channels / kLanes)) {
    across.taps = Extent(across.taps.shape().with(kDown, 1));
    across.padding[kDown] = 0;
    strips = Extent(across.input.shape().with(kDown, divide_up(across.input.size[kDown] + padding, kStrip)));
  }

  MARVIN_HOST_DEVICE void operator()(Cell cell) const {
    Point top = strips.point(cell.row);
    const int start = top.at[kDown] * kStrip;
    const int width = across.taps.size[2];
    top.at[kDown] = 0;

    Pack sums[kStrip]{};
    for (int deep = 0; deep < across.taps.size[0]; ++deep) {
      for (int right = 0; right < width; ++right) {
        const Index row = across.output_row(top, {0, {deep, 0, right}});
        if (row == Window::kOutside) continue;
        add_column(sums, static_cast<int>(row * packs + cell.column), start / kStride - kLead,
                   (deep * kTaps * width + right) * packs + static_cast<int>(cell.column));
      }
    }

    MARVIN_UNROLL
    for (int i = 0; i < kStrip; ++i) {
      top.at[kDown] = start + i - padding;
      const Index row = across.input.row(top);
      if (across.input.holds(kDown, top.at[kDown]))
        finish.store({row, cell.column, row * packs + cell.column}, sums[i]);
    }
  }

  // Adds the products of one column of the filter.
  MARVIN_HOST_DEVICE void add_column(Pack (&sums)[kStrip], int top, int first_line, int first_weight) const {
    StoredPack<StorageT> loaded[kSources]{};
    MARVIN_UNROLL
    for (int i = 0; i < kSources; ++i) {
      const int line = first_line + i;
      if (across.output.holds(kDown, line)) loaded[i] = dy.stored(top + line * across.output.size[2] * packs);
    }
    MARVIN_UNROLL
    for (int tap = 0; tap < kTaps; ++tap) {
      const Pack weights = by_tap[first_weight + tap * across.taps.size[2] * packs];
      MARVIN_UNROLL
      for (int i = tap % kStride; i < kStrip; i += kStride) {
        const Pack values = loaded[kLead + (i - tap) / kStride].unpacked();
        MARVIN_EACH_LANE(lane) sums[i][lane] += values[lane] * weights[lane];
      }
    }
  }
};

template <int kTaps>
Plan build(const Problem& problem) {
  const Index taps = problem.window.taps.positions;
  const auto run = [problem, taps](const Queue& queue, const Operands& operands, char* workspace) {
    auto* by_tap = reinterpret_cast<StorageT*>(workspace);
    StripKernel<kTaps> kernel(problem);
    kernel.dy = {operands.y};
    kernel.by_tap = {by_tap};
    kernel.finish = Finish::of(problem, operands);
    launch_each(queue, {taps, kernel.packs}, TransposeKernel{operands.w, by_tap, taps});
    launch_each(queue, {problem.items * kernel.strips.positions, kernel.packs}, kernel);
  };
  return {.workspace = problem.in_channels * taps * Index{sizeof(StorageT)}, .run = run, .awaits_inputs = true};
}

inline std::vector<Engine::Draft> drafts(const Device& /*device*/, const Problem& p) {
  const int taps = p.window.taps.size[kDown];
  const bool suits = p.unknown == Unknown::Input && p.group_in() == 1 && p.group_out() == 1 &&
                     p.window.stride[kDown] == kStride && !p.window.is_dilated() && (taps == 3 || taps == 5) &&
                     greater(p.in_rows(), p.out_rows()) * p.in_channels <= INT32_MAX;
  if (!suits) return {};
  return {[=] { return taps == 3 ? build<3>(p) : build<5>(p); }};
}

inline constexpr Engine kEngine = Enumerated<drafts>::named("depthwise");

}  // namespace marvin::depthwise

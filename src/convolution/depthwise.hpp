// Convolutions with one filter to a channel. They have too little arithmetic for tensor cores, and memory is the limit.
#pragma once

#include "problem.hpp"

namespace marvin::depthwise {

inline constexpr int kDown = 1;   // The axis of a strip: the cells that one thread computes.
inline constexpr int kStrip = 4;  // Its windows overlap in registers, and those of its neighbours in the cache.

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

// kTaps and kStride are those along the strip. Backward, strips start in the padding, so that all are in step.
template <bool kForward, int kTaps, int kStride>
struct StripKernel {
  static constexpr int kLead = kForward ? 0 : (kTaps - 1) / kStride;
  static constexpr int kSources = kForward ? (kStrip - 1) * kStride + kTaps : kLead + (kStrip - 1) / kStride + 1;

  Window across;  // With a single tap along the strip.
  Extent strips;
  int padding;
  int packs;
  PackIn source{};
  PackIn by_tap{};
  Finish finish{};

  explicit StripKernel(const Problem& problem)
      : across(problem.window), padding(across.padding[kDown]), packs(static_cast<int>(problem.in_channels / kLanes)) {
    across.taps = Extent(across.taps.shape().with(kDown, 1));
    across.padding[kDown] = 0;
    strips = Extent(results().shape().with(kDown, divide_up(results().size[kDown] + (kForward ? 0 : padding), kStrip)));
  }

  MARVIN_HOST_DEVICE const Extent& results() const { return kForward ? across.output : across.input; }
  MARVIN_HOST_DEVICE const Extent& sources() const { return kForward ? across.input : across.output; }

  MARVIN_HOST_DEVICE void operator()(Cell cell) const {
    Point top = strips.point(cell.row);
    const int start = top.at[kDown] * kStrip;
    const int first_source = kForward ? start * kStride - padding : start / kStride - kLead;
    const int width = across.taps.size[2];
    top.at[kDown] = 0;

    Pack sums[kStrip]{};
    for (int deep = 0; deep < across.taps.size[0]; ++deep) {
      for (int right = 0; right < width; ++right) {
        const Point tap{0, {deep, 0, right}};
        const Index row = kForward ? across.input_row(top, tap) : across.output_row(top, tap);
        if (row == Window::kOutside) continue;
        add_column(sums, static_cast<int>(row * packs + cell.column), first_source,
                   (deep * kTaps * width + right) * packs + static_cast<int>(cell.column));
      }
    }

    MARVIN_UNROLL
    for (int i = 0; i < kStrip; ++i) {
      top.at[kDown] = start + i - (kForward ? 0 : padding);
      const Index row = results().row(top);
      if (results().holds(kDown, top.at[kDown])) finish.store({row, cell.column, row * packs + cell.column}, sums[i]);
    }
  }

  // Adds the products of one column of the filter.
  MARVIN_HOST_DEVICE void add_column(Pack (&sums)[kStrip], int top, int first_source, int first_weight) const {
    StoredPack<StorageT> loaded[kSources]{};
    MARVIN_UNROLL
    for (int i = 0; i < kSources; ++i) {
      const int line = first_source + i;
      if (sources().holds(kDown, line)) loaded[i] = source.stored(top + line * sources().size[2] * packs);
    }
    MARVIN_UNROLL
    for (int tap = 0; tap < kTaps; ++tap) {
      const Pack weights = by_tap[first_weight + tap * across.taps.size[2] * packs];
      MARVIN_UNROLL
      for (int i = 0; i < kStrip; ++i) {
        if (!kForward && (i - tap) % kStride != 0) continue;
        const Pack values = loaded[kForward ? i * kStride + tap : kLead + (i - tap) / kStride].unpacked();
        MARVIN_EACH_LANE(lane) sums[i][lane] += values[lane] * weights[lane];
      }
    }
  }
};

template <class Kernel>
Plan strip_plan(const Problem& problem) {
  const Index taps = problem.window.taps.positions;
  const auto run = [problem, taps](const Queue& queue, const Operands& operands, char* workspace) {
    Kernel kernel(problem);
    auto* by_tap = reinterpret_cast<StorageT*>(workspace);
    kernel.source = {problem.unknown == Unknown::Output ? operands.x : operands.y};
    kernel.by_tap = {by_tap};
    kernel.finish = Finish::of(problem, operands);
    launch_each(queue, {taps, kernel.packs}, TransposeKernel{operands.w, by_tap, taps});
    launch_each(queue, {problem.items * kernel.strips.positions, kernel.packs}, kernel);
  };
  return {.workspace = problem.in_channels * taps * Index{sizeof(StorageT)}, .run = run, .awaits_inputs = true};
}

// A column for each tap of each pack. The taps of a pack are neighbours, as they read the same memory.
struct FilterKernel {
  Window window;
  Extent strips;
  int packs;
  PackIn x;
  PackIn dy;
  StorageT* filters;
  bool accumulates;

  MARVIN_HOST_DEVICE Pack operator()(Cell cell) const {
    const Point tap = window.taps.point(cell.column);
    Point out = strips.point(cell.row);
    out.at[kDown] *= kStrip;
    StoredPack<StorageT> inputs[kStrip]{};
    StoredPack<StorageT> gradients[kStrip]{};
    MARVIN_UNROLL
    for (int i = 0; i < kStrip; ++i, ++out.at[kDown]) {
      const auto row = static_cast<int>(window.input_row(out, tap));
      if (row == Window::kOutside || !window.output.holds(kDown, out.at[kDown])) continue;
      inputs[i] = x.stored(row * packs + static_cast<int>(tap.item));
      gradients[i] = dy.stored(static_cast<int>(window.output.row(out) * packs + tap.item));
    }
    Pack sum{};
    MARVIN_UNROLL
    for (int i = 0; i < kStrip; ++i) {
      const Pack input = inputs[i].unpacked();
      const Pack gradient = gradients[i].unpacked();
      MARVIN_EACH_LANE(lane) sum[lane] += input[lane] * gradient[lane];
    }
    return sum;
  }

  MARVIN_HOST_DEVICE void operator()(const Summed<Pack>& sum) const {
    const auto [pack, tap] = window.taps.positions.divide(sum.column);
    const Out weights{.data = filters, .adds = accumulates};
    MARVIN_EACH_LANE(lane) weights.put((pack * kLanes + lane) * window.taps.positions + tap, sum.total[lane]);
  }
};

struct ClearKernel {
  unsigned* counts;

  MARVIN_HOST_DEVICE void operator()(Index i) const { counts[i] = 0; }
};

inline Plan filter_plan(const Device& device, const Problem& problem) {
  const Window& window = problem.window;
  const Extent strips(window.output.shape().with(kDown, divide_up(window.output.size[kDown], kStrip)));
  const SumPlan sums({problem.items * strips.positions, problem.result_count() / kLanes}, device);
  const Index partial_bytes = sums.chunks * sums.grid.columns * Index{sizeof(Pack)};
  const auto run = [=](const Queue& queue, const Operands& operands, char* workspace) {
    const FilterKernel kernel{window,
                              strips,
                              static_cast<int>(problem.in_channels / kLanes),
                              {operands.x},
                              {operands.y},
                              operands.w,
                              problem.epilogue.accumulate};
    auto* arrivals = reinterpret_cast<unsigned*>(workspace + partial_bytes);
    launch_each(queue, {sums.blocks()}, ClearKernel{arrivals});
    launch_sums(queue, sums, reinterpret_cast<Pack*>(workspace), arrivals, kernel, kernel);
  };
  return {.workspace = partial_bytes + sums.blocks() * Index{sizeof(unsigned)}, .run = run, .awaits_inputs = true};
}

template <int kTaps, int kStride>
void add_strip_draft(std::vector<Engine::Draft>& drafts, const Problem& problem) {
  const Window& window = problem.window;
  if (window.taps.size[kDown] != kTaps || window.stride[kDown] != kStride || window.dilation[kDown] != 1) return;
  const auto plan = problem.unknown == Unknown::Output ? strip_plan<StripKernel<true, kTaps, kStride>>
                                                       : strip_plan<StripKernel<false, kTaps, kStride>>;
  drafts.emplace_back([=] { return plan(problem); });
}

inline std::vector<Engine::Draft> drafts(const Device& device, const Problem& problem) {
  if (problem.group_in() != 1 || problem.group_out() != 1) return {};
  if (greater(problem.in_rows(), problem.out_rows()) * problem.in_channels > INT32_MAX) return {};
  if (problem.unknown == Unknown::Filter) return {[&device, problem] { return filter_plan(device, problem); }};
  std::vector<Engine::Draft> found;
  add_strip_draft<3, 1>(found, problem);
  add_strip_draft<3, 2>(found, problem);
  add_strip_draft<5, 1>(found, problem);
  add_strip_draft<5, 2>(found, problem);
  return found;
}

inline constexpr Engine kEngine = Enumerated<drafts>::named("depthwise");

}  // namespace marvin::depthwise

// Plans that run the direct filter kernel, and then add up its blocks.
#pragma once

#include "direct_filter_kernel.hpp"

namespace marvin::direct_filter {

#ifdef __CUDACC__

struct Variant {
  int columns;  // The filters that a block takes.
  int slices;   // Of the output's gradient, that one product takes.
  int slots_per_group;
  int groups;  // At most. Fewer spread the slots over more blocks, which leaves fewer sums to add up.
  int depth;   // Of a tile.
  void (*kernel)(Launch);
};

// The sums over the blocks, of four neighbouring filters at a time.
struct AddBlocks {
  static constexpr int kFilters = 4;
  using Part = Lanes<float, kFilters>;

  Slots slots;
  AxisDivisor parts_per_row;
  AxisDivisor parts_per_slice;
  AxisDivisor slices;
  AxisDivisor taps_per_slice;
  AxisDivisor unit_channels;
  int in_channels;
  int out_channels;
  const Part* partials = nullptr;
  Out w{};

  MARVIN_HOST_DEVICE Part operator()(Cell cell) const { return partials[cell]; }

  MARVIN_HOST_DEVICE void operator()(const Summed<Part>& sum) const {
    const auto [row, part] = parts_per_row.divide(static_cast<int>(sum.column));
    const auto [slices_before, part_in_slice] = parts_per_slice.divide(part);
    const auto [block, slice] = slices.divide(slices_before);
    const auto [unit, in_unit] = unit_channels.divide(row % kSlotRows);
    const Slot slot = slots.at[row / kSlotRows];
    const auto [plane, tap] = taps_per_slice.divide(slot.first_unit + unit);
    const int filter = (block * parts_per_slice + part_in_slice) * kFilters;
    const int channel = plane * unit_channels + in_unit;
    if (unit >= slot.units || channel >= in_channels || filter >= out_channels) return;
    // The first slice of the gradient meets the last tap in depth.
    const int weight = ((slices - 1 - slice) * taps_per_slice + tap) * in_channels + channel;
    for (int i = 0; i < kFilters; ++i)
      w.put((filter + i) * slices * taps_per_slice * in_channels + weight, sum.total[i]);
  }
};

inline Slots slots_for(const direct::Patch& x, const Extent& taps) {
  const auto start = [&](Index unit) {
    return x.start(unit / taps.positions * x.width, taps.point(unit % taps.positions));
  };
  const Index units = x.planes * taps.positions;
  Slots slots{};
  for (Index unit = 0, taken = 0; unit < units; unit += taken) {
    const unsigned spacing = unit + 1 < units ? start(unit + 1) - start(unit) : 0;
    for (taken = 1; taken < kSlotRows / kLanes / x.width && unit + taken < units;) {
      if (start(unit + taken) - start(unit + taken - 1) != spacing) break;
      ++taken;
    }
    // Rows beyond the units are computed too and thrown away. They must not stray far from the patch.
    if (taken * x.width < kSlotRows / kLanes && spacing > 2U * x.line()) taken = 1;
    if (slots.count + Slots::kSpare >= Slots::kMost) fail("the filters do not fit in registers");
    slots.at[slots.count++] = {start(unit) | (taken > 1 ? spacing : 0) << 16, static_cast<short>(unit),
                               static_cast<short>(taken)};
  }
  return slots;
}

// With stacked slices, the tiles run through the depth of x, and each meets three slices of y.
inline Plan build(const Device& device, const Problem& p, Variant variant) {
  const Window& window = p.window;
  const bool stacked = variant.slices > 1;
  const Extent taps(window.taps.shape().with(0, window.taps.size[0] / variant.slices));
  direct::Patch x(window.input, p.in_channels, p.in_channels / kLanes,
                  taps.shape().with(0, taps.size[0] + variant.depth - 1));
  direct::Patch y(window.output, p.out_channels, variant.columns / kLanes, {variant.depth + variant.slices - 1, 1, 1});
  std::copy_n(window.padding, kAxes, x.lead);
  if (stacked) y.lead[0] = variant.slices - 1 - std::exchange(x.lead[0], 0);
  const direct::Tiling tiling(window.output.shape().with(0, (stacked ? window.input : window.output).size[0]), p.items,
                              variant.depth);
  const Slots slots = slots_for(x, taps);

  const Index all_groups = divide_up(slots.count, variant.slots_per_group);
  dim3 blocks(1, divide_up(all_groups, variant.groups), divide_up(p.out_channels, variant.columns));
  blocks.x = std::clamp<Index>(device.properties().multiProcessorCount / (blocks.y * blocks.z), 1, tiling.count);
  const Index threads = divide_up(all_groups, blocks.y) * hopper::kGroupThreads + 32;
  const int spare = hopper::kAlignment + 2 * kLanes * x.line();
  const int stage_size = x.size() + y.size();
  const auto room = static_cast<int>((hopper::prepare(device, variant.kernel) - spare) / stage_size);
  if (room < 3) fail("the patches do not fit in shared memory");
  const int stages = std::min({16, room, static_cast<int>(divide_up(tiling.count, blocks.x))});
  const Launch launch{x,      y,     x.size(), x.line(), x.slice(), stage_size, x.count() + y.count(),
                      tiling, slots, stages,   nullptr};

  const Index parts_per_slice = variant.columns / AddBlocks::kFilters;
  const AddBlocks add{slots,
                      blocks.z * variant.slices * parts_per_slice,
                      parts_per_slice,
                      variant.slices,
                      Index{taps.positions},
                      x.width * kLanes,
                      static_cast<int>(p.in_channels),
                      static_cast<int>(p.out_channels)};
  SumPlan sums({blocks.x, Index{add.parts_per_row} * slots.count * kSlotRows}, device);
  sums.chunks = 1;  // So it needs no partial sums of its own.
  const auto run = [=](const Queue& queue, const Operands& operands, char* workspace) {
    Launch bound = launch;
    bound.x.point_at(operands.x, p.items);
    bound.y.point_at(operands.y, p.items);
    bound.partials = reinterpret_cast<float*>(workspace);
    variant.kernel<<<blocks, threads, (spare + stages * stage_size) * sizeof(uint4), queue.stream>>>(bound);
    check_launch();
    AddBlocks last = add;
    last.partials = reinterpret_cast<const AddBlocks::Part*>(workspace);
    last.w = {operands.w, {}, false, p.epilogue.accumulate};
    launch_sums<4>(queue, sums, static_cast<AddBlocks::Part*>(nullptr), nullptr, last, last);
  };
  return {.workspace = sums.grid.count() * Index{sizeof(AddBlocks::Part)}, .run = run, .awaits_inputs = true};
}

template <int kColumns, int kSlices, int kSlotsPerGroup>
Variant variant(int depth, int groups = most_groups(kColumns * kSlices * kSlotsPerGroup)) {
  return {kColumns, kSlices, kSlotsPerGroup, groups, depth, correlate_tiles<kColumns, kSlices, kSlotsPerGroup>};
}

#endif

inline std::vector<Engine::Draft> drafts([[maybe_unused]] const Device& device, [[maybe_unused]] const Problem& given) {
  std::vector<Engine::Draft> found;
#ifdef __CUDACC__
  const Problem p = direct::in_whole_tiles(given);
  if (!direct::suits(device, p) || p.unknown != Unknown::Filter) return found;
  const int depth = lesser<int>(2, p.window.output.size[0]);
  std::vector variants{variant<32, 1, 4>(1), variant<32, 1, 1>(depth), variant<32, 1, 1>(depth, 2)};
  if (p.out_channels > 32)
    variants.insert(variants.end(), {variant<64, 1, 3>(1), variant<64, 1, 1>(1), variant<64, 1, 1>(1, 2)});
  for (int deep = 1; p.window.taps.size[0] == direct::kStacked && deep <= 4; deep *= 2)
    variants.push_back(variant<32, direct::kStacked, 1>(deep));
  for (const Variant& chosen : variants) found.emplace_back([=, &device] { return build(device, p, chosen); });
#endif
  return found;
}

inline constexpr Engine kEngine = Enumerated<drafts>::named("direct_filter");

}  // namespace marvin::direct_filter

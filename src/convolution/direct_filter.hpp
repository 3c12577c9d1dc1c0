// The filter gradient of a layer with few channels, on Hopper. Each block keeps a part of the gradient in registers
// while it goes through its tiles, and a second kernel adds up the blocks.
#pragma once

#include "../device/launch.hpp"
#include "patch.hpp"

namespace marvin::direct_filter {

using direct::kSide;

inline constexpr int kGroups = 4;
inline constexpr int kThreads = kGroups * hopper::kGroupThreads;
inline constexpr int kSlotRows = 64;

// The 64 rows of one product: evenly spaced units, each the channels of one plane under one tap.
struct Slot {
  unsigned operand;
  short first_unit;
  short units;
};

struct Slots {
  static constexpr int kMost = 80;

  int count = 0;
  Slot at[kMost];
};

struct Launch {
  direct::Patch x;
  direct::Patch y;
  direct::Tiling tiling;
  Slots slots;
  AxisDivisor stages;  // Tiles in shared memory at once.
  float* partials;     // [block][slot][row][column]
};

#ifdef __CUDACC__

template <int kColumns, int kSlotsPerGroup>
__global__ void __launch_bounds__(MARVIN_HAS_WARPGROUPS ? kThreads : 32)
    correlate_tiles([[maybe_unused]] const __grid_constant__ Launch launch) {
#if MARVIN_HAS_WARPGROUPS
  const int group = __shfl_sync(0xffffffffU, threadIdx.x / hopper::kGroupThreads, 0);
  const int first_slot = (blockIdx.y * kGroups + group) * kSlotsPerGroup;
  const int x_size = launch.x.size();
  const int stage_size = x_size + launch.y.size();
  const unsigned first_stage = hopper::pack_address(hopper::shared_memory()) + hopper::kAlignment;
  const auto turns = static_cast<int>(divide_up(launch.tiling.count - blockIdx.x, gridDim.x));
  const auto fetch = [&](int turn) {
    if (threadIdx.x != 0 || turn >= turns) return;
    const int stage = launch.stages.divide(turn).remainder;
    const Point corner = launch.tiling.corner(blockIdx.x + Index{turn} * gridDim.x);
    const hopper::Arrival arrival(stage);
    arrival.expect(launch.x.count() + launch.y.count());
    launch.x.fetch(corner, 0, first_stage + stage * stage_size, arrival);
    launch.y.fetch(corner, blockIdx.z * kColumns, first_stage + stage * stage_size + x_size, arrival);
  };
  std::uint64_t slots[kSlotsPerGroup];
  MARVIN_UNROLL
  for (int i = 0; i < kSlotsPerGroup; ++i) {
    const unsigned slot = launch.slots.at[first_slot + i].operand;
    slots[i] = hopper::across_packs(launch.x.width, slot >> 16, launch.x.line()) | (slot & 0xffff);
  }
  constexpr int kLine = kSide * kColumns / kLanes;
  hopper::Sums<kColumns> sums[kSlotsPerGroup] = {};
  for (int stage = 0; threadIdx.x == 0 && stage < launch.stages; ++stage) hopper::Arrival(stage).initialise();
  hopper::publish();
  __syncthreads();
  await_inputs();

  for (int turn = 0; turn < launch.stages; ++turn) fetch(turn);
  for (int turn = 0; turn < turns; ++turn) {
    const auto [phase, stage] = launch.stages.divide(turn);
    const unsigned x = first_stage + stage * stage_size;
    hopper::Arrival(stage).await(phase);
    MARVIN_UNROLL
    for (int line = 0; line < kSide; line += 2) {
      const std::uint64_t y = hopper::across_packs(kColumns / kLanes, 0, kLine) | (x + x_size + line * kLine);
      MARVIN_UNROLL
      for (int i = 0; i < kSlotsPerGroup; ++i)
        sums[i].template add<1>(slots[i] + (x + line * launch.x.line()), y, true);
    }
    // These products run on while the stage before them is filled again.
    hopper::commit();
    hopper::await_products<1>();
    __syncthreads();
    if (turn > 0) fetch(turn - 1 + launch.stages);
  }
  hopper::await_products();
  for (auto& slot : sums) slot.pin();

  const int thread = threadIdx.x % hopper::kGroupThreads;
  const int columns = gridDim.z * kColumns;
  MARVIN_UNROLL
  for (int i = 0; i < kSlotsPerGroup; ++i) {
    if (first_slot + i >= launch.slots.count) continue;
    const Index first_row =
        (Index{blockIdx.x} * launch.slots.count + first_slot + i) * kSlotRows + thread / 32 * 16 + thread % 32 / 4;
    MARVIN_UNROLL
    for (int pair = 0; pair < kColumns / 4; ++pair) {
      float* target = launch.partials + (first_row + pair % 2 * 8) * columns + blockIdx.z * kColumns + pair / 2 * 8 +
                      thread % 4 * 2;
      *reinterpret_cast<float2*>(target) = {sums[i].at[2 * pair], sums[i].at[2 * pair + 1]};
    }
  }
#endif
}

// The sums over the blocks, of four neighbouring filters at a time.
struct AddBlocks {
  static constexpr int kFilters = 4;
  using Part = Lanes<float, kFilters>;

  Problem problem;
  Slots slots;
  int unit_channels;
  Divisor parts_per_row;
  const Part* partials;
  Out w;

  MARVIN_HOST_DEVICE Part operator()(Cell cell) const { return partials[cell]; }

  MARVIN_HOST_DEVICE void operator()(const Summed<Part>& sum) const {
    const auto [rows_before, part] = parts_per_row.divide(sum.column);
    const Slot slot = slots.at[rows_before / kSlotRows];
    const auto row = static_cast<int>(rows_before % kSlotRows);
    if (row / unit_channels >= slot.units || part * kFilters >= problem.out_channels) return;
    const auto [plane, tap] = problem.window.taps.positions.divide(slot.first_unit + row / unit_channels);
    const Index weight = tap * problem.in_channels + plane * unit_channels + row % unit_channels;
    const Index size = problem.filter_size();
    for (int i = 0; i < kFilters; ++i) w.put((part * kFilters + i) * size + weight, sum.total[i]);
  }
};

inline Slots slots_for(const direct::Patch& x, const Extent& taps) {
  const auto start = [&](Index unit) { return x.start(unit / taps.positions, taps.point(unit % taps.positions)); };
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
    if (slots.count + 4 * kGroups >= Slots::kMost) fail("the filters do not fit in registers");
    slots.at[slots.count++] = {start(unit) | (taken > 1 ? spacing : 0) << 16, static_cast<short>(unit),
                               static_cast<short>(taken)};
  }
  return slots;
}

#endif

// The recipe is the filters that a block takes, and the slots that a warpgroup does.
inline Plan restore([[maybe_unused]] const Device& device, [[maybe_unused]] const Problem& problem,
                    Constraints /*constraints*/, [[maybe_unused]] const std::string& recipe) {
#ifdef __CUDACC__
  const Index columns = recipe.starts_with("32") ? 32 : 64;
  const Index per_group = recipe.ends_with("x1") ? 1 : columns == 32 ? 4 : 3;
  const auto kernel = per_group == 4   ? correlate_tiles<32, 4>
                      : per_group == 3 ? correlate_tiles<64, 3>
                      : columns == 32  ? correlate_tiles<32, 1>
                                       : correlate_tiles<64, 1>;
  const Window& window = problem.window;
  direct::Patch x(window.input, problem.in_channels, problem.in_channels, window.taps);
  std::copy_n(window.padding, kAxes, x.lead);
  const direct::Patch y(window.output, problem.out_channels, columns, Extent());
  const Index spare = hopper::kAlignment + 2 * kLanes * x.line();
  const Index stages = lesser<Index>(16, (hopper::prepare(device, kernel) - spare) / (x.size() + y.size()));
  if (stages < 3) fail("the patches do not fit in shared memory");
  const Index packs = spare + stages * (x.size() + y.size());
  const Launch launch{x, y, {window.output, problem.items}, slots_for(x, window.taps), stages, nullptr};
  const Index threads = lesser<Index>(kGroups, divide_up(launch.slots.count, per_group)) * hopper::kGroupThreads;

  dim3 blocks(1, divide_up(launch.slots.count, kGroups * per_group), divide_up(problem.out_channels, columns));
  blocks.x = std::clamp<Index>(device.properties().multiProcessorCount / (blocks.y * blocks.z), 1, launch.tiling.count);
  const Index parts_per_row = blocks.z * columns / AddBlocks::kFilters;
  SumPlan sums({blocks.x, parts_per_row * launch.slots.count * kSlotRows}, device);
  sums.chunks = 1;  // So it needs no partial sums of its own.
  const auto run = [=](const Queue& queue, const Operands& operands, char* workspace) {
    Launch bound = launch;
    bound.x.point_at(operands.x, problem.items);
    bound.y.point_at(operands.y, problem.items);
    bound.partials = reinterpret_cast<float*>(workspace);
    kernel<<<blocks, threads, packs * sizeof(uint4), queue.stream>>>(bound);
    check_launch();
    const AddBlocks add{problem,
                        launch.slots,
                        x.width * kLanes,
                        parts_per_row,
                        reinterpret_cast<const AddBlocks::Part*>(workspace),
                        Out{operands.w, {}, false, problem.epilogue.accumulate}};
    launch_sums<4>(queue, sums, static_cast<AddBlocks::Part*>(nullptr), nullptr, add, add);
  };
  return {recipe, sums.grid.count() * Index{sizeof(AddBlocks::Part)}, run};
#else
  fail("this build has no GPU code");
#endif
}

inline std::vector<Engine::Draft> propose(const Device& device, const Problem& problem, Constraints constraints) {
  std::vector<Engine::Draft> drafts;
  if (!direct::suits(device, problem) || problem.unknown != Unknown::Filter) return drafts;
  for (const char* recipe : {"32x4", "64x3", "32x1", "64x1"})
    drafts.emplace_back([=, &device] { return restore(device, problem, constraints, recipe); });
  return drafts;
}

inline constexpr Engine kEngine{"direct_filter", propose, restore};

}  // namespace marvin::direct_filter

// Plans that run the direct kernel: for the output, the gradient of the input, and some transposed convolutions.
#pragma once

#include "direct_kernel.hpp"

namespace marvin::direct {

#ifdef __CUDACC__

struct Variant {
  Index columns;  // That a block makes.
  Index slices;   // Of the output, that one product adds to.
  Index depth;    // Of a tile.
};

inline const Extent& result_extent(const Problem& p) {
  return p.unknown == Unknown::Input ? p.window.input : p.window.output;
}

// A transposed convolution whose windows tile its result is a pointwise one that makes a whole window at once.
inline Problem without_spread(Problem p) {
  const Window& w = p.window;
  for (int axis = 0; axis < kAxes; ++axis) {
    if (p.unknown != Unknown::Input || w.is_dilated() || w.stride[axis] != w.taps.size[axis] || w.padding[axis] != 0 ||
        w.input.size[axis] != w.output.size[axis] * w.stride[axis])
      return p;
  }
  p.in_channels *= w.taps.positions;
  p.window = {w.output, w.output, Extent()};
  return p;
}

// The gradient of the input is the same sum, with the roles swapped and the filters mirrored.
inline void set_up_products(Launch& launch, const Problem& p, Index slices) {
  const Window& window = p.window;
  launch.mirrored = p.unknown == Unknown::Input;
  const Index packs = (launch.mirrored ? p.out_channels : p.in_channels) / kLanes;
  const Extent taps(window.taps.shape().with(0, window.taps.size[0] / slices));
  Patch& patch = launch.patch = {launch.mirrored ? window.output : window.input, packs * kLanes, packs, taps.shape()};
  for (int axis = 0; axis < kAxes; ++axis)
    patch.lead[axis] = launch.mirrored ? window.taps.size[axis] - 1 - window.padding[axis] : window.padding[axis];
  launch.patch_size = patch.size();
  launch.patch_count = patch.count();
  launch.patch_layout = hopper::along_packs(patch.width, 0, patch.line());

  launch.in_channels = static_cast<int>(p.in_channels);
  launch.out_channels = static_cast<int>(p.out_channels);
  launch.taps = static_cast<int>(window.taps.positions);
  launch.packs_per_tap = packs == 1 ? 1 : round_up(packs, 2);
  const Index terms = launch.packs_per_tap * taps.positions;
  if (terms > Index{2} * Launch::kMostSteps) fail("the filters are too large");
  launch.steps = static_cast<int>(divide_up(terms, 2));
  const auto start = [&](Index k) {
    return patch.start(k % launch.packs_per_tap, taps.point(k / launch.packs_per_tap));
  };
  for (Index k = 0; k < terms; k += 2) {
    launch.patch_operands[k / 2] =
        start(k) | static_cast<unsigned>(hopper::along_packs(1, start(lesser(k + 1, terms - 1)) - start(k), 0));
  }
}

inline void set_up_result(Launch& launch, const Problem& given, const Problem& p) {
  launch.packs = static_cast<int>(p.result_columns() / kLanes);
  launch.pitch = given.result_columns() / kLanes;
  if (launch.packs > launch.pitch) launch.spread = given.window;
  launch.pool_depth = p.epilogue.pool_depth;
  const Extent extent = launch.pool_depth > 0 ? p.pooling().output : result_extent(p);
  launch.target = Target::of(extent, launch.pitch, launch.spread.taps.shape());
}

inline Plan build(const Device& device, const Problem& given, const Problem& p, Variant variant) {
  const auto kernel = variant.slices > 1      ? convolve_tiles<32, kStacked>
                      : variant.columns == 32 ? convolve_tiles<32, 1>
                                              : convolve_tiles<64, 1>;
  Launch launch{};
  set_up_products(launch, p, variant.slices);
  set_up_result(launch, given, p);
  launch.tiling = {result_extent(p).shape(), p.items, variant.depth};
  launch.turns_per_tile = variant.depth + variant.slices - 1;

  dim3 blocks(1, divide_up(p.result_columns(), variant.columns));
  blocks.x = std::clamp<Index>(device.properties().multiProcessorCount / blocks.y, 1, launch.tiling.count);
  launch.filter_packs = static_cast<int>(round_up(launch.steps, 4) * 2 * variant.columns * variant.slices);
  const Index filter_packs = hopper::kAlignment + launch.filter_packs;
  // The lines of a product overlap in a patch of single packs. compute-sanitizer takes them to lie end to end.
  const Index spare = launch.patch.width == 1 ? 2 * kSide * kSide : 0;
  const Index room = (hopper::prepare(device, kernel) - filter_packs - spare) / launch.patch_size;
  if (room < 1) fail("the filters do not fit in shared memory");
  const Index tiles = divide_up(launch.tiling.count, blocks.x);
  launch.groups = static_cast<int>(std::min<Index>({kMostGroups, room, tiles}));
  const Index turns = divide_up(tiles, launch.groups) * launch.turns_per_tile;
  launch.buffers = static_cast<int>(std::min<Index>({kMostBuffers, room / launch.groups, turns}));
  const Index packs = filter_packs + Index{launch.groups} * launch.buffers * launch.patch_size + spare;
  const int threads = std::clamp(launch.filter_packs / 1024, launch.groups, kMostGroups) * kThreadsPerGroup;

  const auto run = [=](const Queue& queue, const Operands& operands, char* /*workspace*/) {
    Launch bound = launch;
    bound.patch.point_at(launch.mirrored ? operands.y : operands.x, p.items);
    bound.filters = operands.w;
    bound.finish = Finish::of(p, operands);
    if (launch.pool_depth > 0) bound.finish.result = operands.pooled;
    bound.winners = reinterpret_cast<WinnersOf<std::uint8_t>*>(operands.winners);
    bound.weights_are_settled = queue.weights_are_settled;
    kernel<<<blocks, threads, packs * sizeof(uint4), queue.stream>>>(bound);
    check_launch();
  };
  return {.run = run, .awaits_inputs = true, .pools = launch.pool_depth > 0};
}

#endif

inline std::vector<Engine::Draft> drafts([[maybe_unused]] const Device& device, [[maybe_unused]] const Problem& given) {
  std::vector<Engine::Draft> found;
#ifdef __CUDACC__
  const Problem p = given.window.is_pointwise() ? in_whole_tiles(given) : without_spread(given);
  if (!suits(device, p) || p.unknown == Unknown::Filter) return found;
  const auto offer = [&](Variant variant) {
    found.emplace_back([=, &device] { return build(device, given, p, variant); });
  };
  const Index least = greater(p.epilogue.pool_depth, 1);
  offer({32, 1, least});
  if (p.result_columns() > 32) offer({64, 1, least});
  // Deep tiles waste fewer turns on starting up, and shallow ones share the work out better.
  const Index slices = result_extent(p).size[0];
  for (Index parts = 1; p.window.taps.size[0] == kStacked && parts <= 8 && parts * 3 <= slices; parts *= 2)
    offer({32, kStacked, round_up(divide_up(slices, parts), least)});
#endif
  return found;
}

inline constexpr Engine kEngine = Enumerated<drafts>::named("direct");

}  // namespace marvin::direct

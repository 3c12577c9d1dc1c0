// Convolution straight from its definition: the judge of every GPU plan, and the last resort when none exists.
#pragma once

#include "problem.hpp"

namespace marvin::reference {

// The k-th of the products that make up the result at (row, column).
MARVIN_HOST_DEVICE inline ComputeT product(const Problem& p, const Operands& operands, Index row, Index column,
                                           Index k) {
  const Window& window = p.window;
  if (p.unknown == Unknown::Input) {
    const Index tap = k / p.group_out();
    const Index filter = column / p.group_in() * p.group_out() + k % p.group_out();
    const Index out = window.output_row(window.input.point(row), window.taps.point(tap));
    if (out == Window::kOutside) return 0;
    return widen(operands.y[out * p.out_channels + filter]) *
           widen(operands.w[filter * p.filter_size() + tap * p.group_in() + column % p.group_in()]);
  }
  const bool forward = p.unknown == Unknown::Output;
  const Index out = forward ? row : k;
  const Index filter = forward ? column : row;
  const Index weight = forward ? k : column;
  const Index in = window.input_row(window.output.point(out), window.taps.point(weight / p.group_in()));
  if (in == Window::kOutside) return 0;
  return widen(operands.x[in * p.in_channels + filter / p.group_out() * p.group_in() + weight % p.group_in()]) *
         widen(forward ? operands.w[filter * p.filter_size() + weight] : operands.y[out * p.out_channels + filter]);
}

// Of the pack at `cell`, the products first, first + step, and so on.
MARVIN_HOST_DEVICE inline Pack partial_sum(const Problem& p, const Operands& operands, Cell cell, Index first,
                                           Index step) {
  Pack sum{};
  for (int lane = 0; lane < kLanes; ++lane) {
    // A filter's packs run on across its rows, whose length need not be a whole number of them.
    const Index element = cell.index * kLanes + lane;
    for (Index k = first; k < p.depth(); k += step) {
      sum[lane] += product(p, operands, element / p.result_columns(), element % p.result_columns(), k);
    }
  }
  return sum;
}

inline Grid packs_of(const Problem& p) {
  if (p.unknown == Unknown::Filter) return {p.result_count() / kLanes};
  return {p.result_rows(), p.result_columns() / kLanes};
}

struct WholeKernel {
  Problem problem;
  Operands operands;
  Finish finish;
  Index columns;

  MARVIN_HOST_DEVICE void operator()(Team team) const {
    const Cell cell{team.row / columns, team.row % columns, team.row};
    Pack sum = partial_sum(problem, operands, cell, team.member, team.size);
    MARVIN_EACH_LANE(lane) sum[lane] = team.sum(sum[lane]);
    if (team.member == 0) finish.store(cell, sum);
  }
};

inline Plan restore(const Device& /*device*/, const Problem& problem, Constraints /*constraints*/,
                    const std::string& recipe) {
  return {recipe, 0, [problem](const Queue& queue, const Operands& operands, char* /*workspace*/) {
            const Grid packs = packs_of(problem);
            launch_teams(queue, {packs.count(), problem.depth()},
                         WholeKernel{problem, operands, Finish::of(problem, operands), packs.columns});
          }};
}

inline std::vector<Engine::Draft> propose(const Device& device, const Problem& problem, Constraints constraints) {
  return {[&device, problem, constraints] { return restore(device, problem, constraints, ""); }};
}

inline constexpr Engine kEngine{"reference", propose, restore};

}  // namespace marvin::reference

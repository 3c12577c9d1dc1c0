// The order of the rewrites. A net gives the same results, within rounding, with all of them off.
#pragma once

#include "fuse_relu.hpp"
#include "narrow_data.hpp"
#include "unfold_stem.hpp"

namespace marvin {

inline void rewrite(Graph& graph) {
  graph.tidy();
  if (!graph.model.options.fuse) return;
  drop_idle_dropout(graph);
  fuse_relu(graph);
  unfold_stems(graph);
  narrow_data(graph);
}

}  // namespace marvin

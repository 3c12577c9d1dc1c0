// The order of the rewrites. A net gives the same results, within rounding, with all of them off.
#pragma once

#include "fold_normalization.hpp"
#include "fuse_epilogue.hpp"
#include "fuse_lrn.hpp"
#include "narrow_data.hpp"
#include "split_concat.hpp"
#include "split_groups.hpp"
#include "unfold_stem.hpp"

namespace marvin {

inline void rewrite(Graph& graph) {
  graph.tidy();
  if (!graph.model.options.fuse) return;
  drop_idle_dropout(graph);
  fold_normalization(graph);
  split_concat(graph);
  fuse_residual(graph);
  fuse_relu(graph);
  fuse_lrn(graph);
  split_groups(graph);
  unfold_stems(graph);
  unfold_data(graph);
  narrow_data(graph);
}

}  // namespace marvin

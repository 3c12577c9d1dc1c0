// The usual LRN is computed by the max pooling after it, as that reads its cells.
#pragma once

#include "../layers/pooling.hpp"

namespace marvin {

inline void fuse_lrn(Graph& graph) {
  graph.rewrite_each<Lrn>([](Lrn& lrn) {
    auto* pooling = sole_consumer<Pooling>(lrn.out[0]);
    lrn.is_left_to_pooling = pooling && pooling->mode == Pooling::Mode::Max && lrn.size == Lrn::kUsualSize &&
                             pooling->window.stride[1] == 2 && PoolTiles::suits(pooling->window, lrn.norm().packs);
  });
}

}  // namespace marvin

// cuDNN runs two groups slower than one convolution of twice the arithmetic, with zeros between the groups.
#pragma once

#include "../layers/convolution.hpp"

namespace marvin {

inline void merge_groups(Graph& graph) {
  graph.rewrite_each<Convolution>([&](Convolution& conv) {
    if (conv.geometry.groups == 2 && kMixedPrecision && graph.model.device.is_gpu()) conv.run_as_one_group(graph);
  });
}

}  // namespace marvin

// A ReLU joins the epilogue of the product before it, and a Dropout that does nothing goes.
#pragma once

#include "../layers/activation.hpp"
#include "../layers/dropout.hpp"
#include "../layers/linear.hpp"

namespace marvin {

// The readers of a layer's output read its input instead, and the next tidy() drops the layer.
inline void bypass(Layer& layer, Value* input) {
  for (Layer* consumer : layer.out[0]->consumers)
    std::replace(consumer->in.begin(), consumer->in.end(), layer.out[0], input);
  std::erase(input->consumers, &layer);
  input->consumers.insert(input->consumers.end(), layer.out[0]->consumers.begin(), layer.out[0]->consumers.end());
  layer.out[0]->consumers.clear();
}

inline void drop_idle_dropout(Graph& graph) {
  graph.rewrite_each<Dropout>([&](Dropout& dropout) {
    if (!graph.trains() || dropout.rate == 0) bypass(dropout, dropout.in[0]);
  });
}

inline void fuse_relu(Graph& graph) {
  graph.rewrite_each<Linear>([](Linear& linear) {
    auto* activation = sole_consumer<Activation>(linear.out[0]);
    if (!activation || !activation->is_relu()) return;
    linear.rectifies = linear.out[0]->rectified = true;
    bypass(*activation, linear.out[0]);
  });
}

}  // namespace marvin

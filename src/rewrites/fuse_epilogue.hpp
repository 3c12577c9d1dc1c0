// A sum and a ReLU join the epilogue of the layer before them, and a Dropout that does nothing goes.
#pragma once

#include "../layers/activation.hpp"
#include "../layers/dropout.hpp"
#include "../layers/elementwise.hpp"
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

// The producer moves down to the sum, by which point the other operand exists.
inline void fuse_residual(Graph& graph) {
  graph.rewrite_each<ElementWise>([&](ElementWise& sum) {
    const Operation& operation = sum.operation;
    if (operation.mode != Operation::Mode::Sum || operation.factors[0] != 1 || operation.factors[1] != 1) return;
    for (int own = 0; own < 2 && sum.out[0]->is_packed() && sum.in[0]->shape == sum.in[1]->shape; ++own) {
      auto* producer = producer_of<LayerWithEpilogue>(sum.in[own]);
      if (!producer || sum.in[own]->consumers.size() != 1 || producer->in[LayerWithEpilogue::kAddend]) continue;
      Value* addend = sum.in[1 - own];
      if (addend == producer->in[LayerWithEpilogue::kData]) continue;  // One kernel would write its gradient twice.
      producer->in[LayerWithEpilogue::kAddend] = addend;
      graph.move_here(*producer);
      return bypass(sum, sum.in[own]);
    }
  });
}

inline void fuse_relu(Graph& graph) {
  graph.rewrite_each<LayerWithEpilogue>([](LayerWithEpilogue& layer) {
    auto* activation = sole_consumer<Activation>(layer.out[0]);
    if (!activation || activation->rectifier() == Rectifier::None) return;
    // A Linear's gradient is gated by the sign of its output alone. Others keep a mask of their own.
    const bool by_sign = dynamic_cast<Linear*>(&layer) && layer.out[0]->needs_gradient;
    if (by_sign && activation->rectifier() != Rectifier::ReLU) return;
    layer.rectifier = activation->rectifier();
    layer.out[0]->rectified = by_sign;
    bypass(*activation, layer.out[0]);
  });
}

}  // namespace marvin

// Layers that can add a tensor to their result and apply a ReLU to it on its way out.
#pragma once

#include "../steps/steps.hpp"

namespace marvin {

struct LayerWithEpilogue : Layer {
  enum Input : std::uint8_t { kData, kWeight, kBias, kAddend };

  Rectifier rectifier = Rectifier::None;

  Layout wants(std::size_t /*i*/) const override { return Layout::Packed; }
};

MARVIN_HOST_DEVICE inline void store_total(const Summed<Pack>& sum, PackOut total) { total.put(sum.column, sum.total); }

// The gradient of the bias that was added to `value`, if the only consumer of that value may work it out in passing.
inline Value* bias_gradient_behind(Steps& steps, const Value* value) {
  return steps.fuses() && value->consumers.size() == 1 ? steps.gradient(value->bias) : nullptr;
}

}  // namespace marvin

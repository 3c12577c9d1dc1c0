// Weights moved into another arrangement by a table, with the gradient moved back.
#pragma once

#include "steps.hpp"

namespace marvin {

struct Rearrange : Layer {
  using Mapping = std::function<Index(Index filter, Index channel, Index tap)>;

  static constexpr Index kNowhere = -1;

  Format target;
  Mapping offset_in_target;  // No two weights may go to one place. The places that none goes to are zero.

  Rearrange(Format format, Mapping mapping) : target(std::move(format)), offset_in_target(std::move(mapping)) {}

  static MARVIN_HOST_DEVICE void take(Index i, const int* sources, In from, Out to) {
    to.put(i, sources[i] < 0 ? 0 : from[sources[i]]);
  }

  void move(Steps& steps, Value* from, Value* to, bool is_forward) const {
    const Index count = to->stored_count();
    if (greater(count, from->stored_count()) > INT32_MAX) fail("it has more than 2^31 weights to rearrange");
    Value* table = steps.graph.table<int>(count, [=, original = Format(*in[0]), mapping = offset_in_target] {
      std::vector<int> sources(count, -1);
      const Shape& shape = original.shape;
      const Strides strides = original.strides();
      for (Index row = 0, taps = shape.positions(); row < shape.items() * shape.channels(); ++row) {
        const Index filter = row / shape.channels();
        const Index channel = row % shape.channels();
        for (Index tap = 0; tap < taps; ++tap) {
          const Index before = strides(filter, channel, tap);
          const Index after = mapping(filter, channel, tap);
          if (after != kNowhere) sources[is_forward ? after : before] = static_cast<int>(is_forward ? before : after);
        }
      }
      return sources;
    });
    steps.each<take>({count}, table, from, to);
  }

  Layout wants(std::size_t /*i*/) const override { return Layout::Any; }
  bool rearranges_weights() const override { return true; }
  void connect(Graph& /*graph*/) override { out[0]->set(target); }
  void forward(Steps& steps) override { move(steps, in[0], out[0], true); }
  void backward(Steps& steps) override { move(steps, steps.gradient(out[0]), steps.gradient(in[0]), false); }
};

}  // namespace marvin

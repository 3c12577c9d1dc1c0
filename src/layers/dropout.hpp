// Dropout: in training, zeroes numbers at random and scales up the rest.
#pragma once

#include "../steps/steps.hpp"

namespace marvin {

struct Dropout : Layer {
  double rate = 0.5;

  void describe(Attributes& attributes) override {
    attributes.add("dropout_rate", rate,
                   {.doc = "The chance of a zero.", .min = 0, .max = 0.999, .alias = "dropout_ratio"});
  }

  Layout wants(std::size_t /*i*/) const override { return Layout::Packed; }

  // The mask is never stored: it is drawn again, from the same batch number.
  struct Mask {
    static constexpr int kBits = 16;

    Random random;
    unsigned threshold;
    ComputeT scale;
    Shard shard;

    MARVIN_HOST_DEVICE Pack apply(Pack values, Index batch, Index pack) const {
      const Random stream = random.fork(shard.number(batch));
      const std::uint64_t bits[] = {stream.bits(2 * pack), stream.bits(2 * pack + 1)};
      MARVIN_EACH_LANE(lane) {
        const auto draw = static_cast<std::uint16_t>(bits[lane / 4] >> kBits * (lane % 4));
        values[lane] = draw < threshold ? 0 : values[lane] * scale;
      }
      return values;
    }
  };

  Mask mask(Graph& graph) const {
    const double used = graph.trains() ? rate : 0;
    return {graph.model.random(*entry, text(share)), static_cast<unsigned>(std::lround(used * (1 << Mask::kBits))),
            static_cast<ComputeT>(1 / (1 - used)), graph.model.shard};
  }

  static MARVIN_HOST_DEVICE void drop(Cell cell, Mask mask, const Index* batch, PackIn from, PackOut to) {
    to.put(cell, mask.apply(from[cell], *batch, cell));
  }

  // After a ReLU, the output is positive exactly where both let the gradient through.
  static MARVIN_HOST_DEVICE void pass_where_positive(Cell cell, ComputeT scale, PackIn y, PackIn dy, PackOut dx) {
    dx.put(cell, gated_by(y[cell], dy[cell]) * scale);
  }

  void forward(Steps& steps) override {
    steps.each<drop>(in[0]->packs(), mask(steps.graph), steps.graph.clock(), in[0], out[0]);
  }

  void backward(Steps& steps) override {
    Value* dy = steps.gradient(out[0]);
    Value* dx = steps.gradient(in[0]);
    if (!in[0]->rectified) return steps.each<drop>(dx->packs(), mask(steps.graph), steps.graph.clock(), dy, dx);
    steps.gating(dx, [&] { steps.each<pass_where_positive>(dx->packs(), mask(steps.graph).scale, out[0], dy, dx); });
  }
};

inline const Register<Dropout> kDropout{
    "Dropout",
    {.doc = "In training, zeroes each number at random and divides the rest by 1 - rate. In testing, nothing."}};

}  // namespace marvin

// The arithmetic of the solvers, for one weight.
#pragma once

#include "../device/views.hpp"
#include "../net/settings.hpp"

namespace marvin {

// An Optimizer in the type that the update computes in.
struct UpdateRule {
  using Kind = Optimizer::Kind;

  Kind kind = Kind::SGD;
  bool l1 = false;
  ComputeT momentum = 0;
  ComputeT second_momentum = 0;
  ComputeT delta = 0;

  UpdateRule() = default;
  explicit UpdateRule(const Optimizer& optimizer)
      : kind(optimizer.kind),
        l1(optimizer.regularizer == Optimizer::Regularizer::L1),
        momentum(static_cast<ComputeT>(optimizer.momentum)),
        second_momentum(static_cast<ComputeT>(kind == Kind::RMSprop ? optimizer.rms_decay : optimizer.momentum2)),
        delta(static_cast<ComputeT>(optimizer.delta)) {}

  static MARVIN_HOST_DEVICE ComputeT blend(ComputeT& average, ComputeT decay, ComputeT value) {
    return average = decay * average + (1 - decay) * value;
  }

  MARVIN_HOST_DEVICE ComputeT penalty(ComputeT w) const { return l1 ? static_cast<ComputeT>((w > 0) - (w < 0)) : w; }

  // What to subtract from each weight. `correction` removes the start-up bias of Adam's moments.
  MARVIN_HOST_DEVICE Pack step(const Pack& w, Pack g, ComputeT rate, ComputeT correction, ComputeT decay, Pack& first,
                               Pack& second) const {
    if (kind != Kind::AdamW) MARVIN_EACH_LANE(i) g[i] += decay * penalty(w[i]);
    Pack u;
    switch (kind) {
      case Kind::SGD: MARVIN_EACH_LANE(i) u[i] = first[i] = momentum * first[i] + rate * g[i]; break;
      case Kind::NAG:
        MARVIN_EACH_LANE(i) u[i] = momentum * (first[i] = momentum * first[i] + rate * g[i]) + rate * g[i];
        break;
      case Kind::AdaGrad:
        MARVIN_EACH_LANE(i) {
          u[i] = first[i] = momentum * first[i] + rate * g[i] / (std::sqrt(second[i] += g[i] * g[i]) + delta);
        }
        break;
      case Kind::RMSprop:
        MARVIN_EACH_LANE(i) u[i] = rate * g[i] / (std::sqrt(blend(first[i], second_momentum, g[i] * g[i])) + delta);
        break;
      case Kind::AdaDelta:
        MARVIN_EACH_LANE(i) {
          const ComputeT scaled =
              g[i] * std::sqrt((second[i] + delta) / (blend(first[i], momentum, g[i] * g[i]) + delta));
          blend(second[i], momentum, scaled * scaled);
          u[i] = rate * scaled;
        }
        break;
      default:
        MARVIN_EACH_LANE(i) {
          u[i] = rate * correction * blend(first[i], momentum, g[i]) /
                 (std::sqrt(blend(second[i], second_momentum, g[i] * g[i])) + delta);
          if (kind == Kind::AdamW) u[i] += rate * decay * penalty(w[i]);
        }
    }
    return u;
  }

  // Moves a running statistic toward the batch's. `mass` is the weight of all that it has seen, which is short of 1
  // at the start; dividing by it removes the bias toward the first value.
  static MARVIN_HOST_DEVICE Pack step_of_statistic(const Pack& running, const Pack& batch, Pack& mass) {
    constexpr auto kKept = static_cast<ComputeT>(0.9);
    Pack u;
    MARVIN_EACH_LANE(i) u[i] = (running[i] - batch[i]) * (1 - kKept) / blend(mass[i], kKept, 1);
    return u;
  }
};

}  // namespace marvin

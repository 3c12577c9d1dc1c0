// Losses that compare each number with its own target.
#pragma once

#include "loss_rows.hpp"

namespace marvin {

struct PointwiseLoss {
  enum class Kind : std::uint8_t { SmoothL1, Euclidean };

  struct Term {
    ComputeT loss;
    ComputeT slope;
  };

  ChannelRows rows{};
  Kind kind = Kind::Euclidean;
  ComputeT factor = 1;

  // The weight multiplies the difference. The loss is the one that has the original's gradient.
  MARVIN_HOST_DEVICE Term term(ComputeT x, ComputeT target, ComputeT weight) const {
    if (weight == 0) return {0, 0};
    const ComputeT v = weight * (x - target);
    if (kind == Kind::SmoothL1 && std::abs(v) >= 1) return {(2 * std::abs(v) - 1) / (2 * weight), v / std::abs(v)};
    return {v * v / (2 * weight), v};
  }

  static MARVIN_HOST_DEVICE void row(Team team, const PointwiseLoss& self, In x, In target, In weights,
                                     const ComputeT* loss_scale, Out dx, RowScore* scores) {
    const Channels channels(team, self.rows);
    ComputeT loss = 0;
    MARVIN_EACH_CHANNEL(c, channels) {
      const Term term =
          self.term(channels.read(x, c), channels.read(target, c), weights ? channels.read(weights, c) : 1);
      loss += term.loss;
      if (dx) channels.put(dx, c, scaled(self.factor, loss_scale) * term.slope);
    }
    if (dx) channels.clear_padding(dx);
    loss = team.sum(loss);
    if (team.member == 0) scores[team.row] = {loss, static_cast<ComputeT>(channels.count)};
  }
};

}  // namespace marvin

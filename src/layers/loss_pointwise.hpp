// Losses that compare each number with its own target.
#pragma once

#include "loss_settings.hpp"

namespace marvin {

struct PointwiseLoss {
  using Mode = LossSettings::Mode;

  ChannelRows rows{};
  Mode mode = Mode::Euclidean;
  IgnoredLabel ignores{};
  ComputeT factor = 1;

  MARVIN_HOST_DEVICE LossTerm term(ComputeT x, ComputeT target, ComputeT weight) const {
    if (weight == 0 || ignores(target)) return {0, 0};
    if (mode == Mode::SigmoidCrossEntropy) {
      const ComputeT decay = std::exp(-std::abs(x));  // Unlike exp(-x), it cannot overflow.
      const ComputeT probability = (x < 0 ? decay : 1) / (1 + decay);
      return {weight * ((x < 0 ? 0 : x) - x * target + std::log1p(decay)), weight * (probability - target)};
    }
    // The weight multiplies the difference. The loss is the one that has the original's gradient.
    const ComputeT v = weight * (x - target);
    if (mode == Mode::SmoothL1 && std::abs(v) >= 1) return {(2 * std::abs(v) - 1) / (2 * weight), v / std::abs(v)};
    return {v * v / (2 * weight), v};
  }

  static MARVIN_HOST_DEVICE void row(Team team, const PointwiseLoss& self, In x, In target, In weights,
                                     const ComputeT* loss_scale, Out dx, RowScore* scores) {
    const Channels channels(team, self.rows);
    ComputeT loss = 0;
    MARVIN_EACH_CHANNEL(c, channels) {
      const LossTerm term =
          self.term(channels.read(x, c), channels.read(target, c), weights ? channels.read(weights, c) : 1);
      loss += term.loss;
      if (dx) channels.put(dx, c, scaled(self.factor, loss_scale) * term.slope);
    }
    if (dx) channels.clear_padding(dx);
    loss = team.sum(loss);
    if (team.member == 0) scores[team.row] = {loss, static_cast<ComputeT>(channels.count)};
  }

  static void connect(LossSettings& loss) {
    loss.require_same_shape(loss.in[1]);
    loss.require_same_shape(loss.in[2]);
  }

  static Value* score(const LossSettings& loss, Steps& steps) {
    const auto& in = loss.in;
    const Shape& shape = in[0]->shape;
    const Grid grid = ChannelRows::grid(shape);
    Value* scores = steps.scratch(Format::array<RowScore>(grid.rows));
    steps.teams<row>(grid, PointwiseLoss{ChannelRows(shape), loss.mode, loss.ignored(), loss.factor(shape.count())},
                     in[0], in[1], in[2], LossSettings::loss_scale(steps), steps.gradient(in[0]), scores);
    return scores;
  }
};

}  // namespace marvin

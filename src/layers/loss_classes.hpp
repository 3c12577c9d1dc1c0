// The multinomial loss: one class for each item and position.
#pragma once

#include "loss_rows.hpp"

namespace marvin {

struct ClassLoss {
  static constexpr Index kNoLabel = INT64_MIN;
  static constexpr ComputeT kTiny = std::numeric_limits<ComputeT>::min();

  ChannelRows rows{};
  bool from_logits = false;  // Otherwise from probabilities.
  Index ignore_label = kNoLabel;
  ComputeT smoothing = 0;
  Index top_k = 1;
  bool weights_repeat = false;  // The third input has one item.
  ComputeT factor = 1;

  static MARVIN_HOST_DEVICE void row(Team team, const ClassLoss& self, In x, In labels, In weights,
                                     const ComputeT* class_weights, const ComputeT* loss_scale, Out dx,
                                     RowScore* scores, Fault bad_label) {
    const Channels channels(team, self.rows);
    const ComputeT given = labels[team.row];
    const bool in_range = given >= 0 && given < static_cast<ComputeT>(channels.count) && given == std::floor(given);
    const bool ignored = given == static_cast<ComputeT>(self.ignore_label);
    if (!in_range && !ignored) bad_label.report(given);
    const Index label = in_range ? static_cast<Index>(given) : 0;
    ComputeT weight = ignored ? 0 : class_weights ? class_weights[label] : 1;
    if (weights)
      weight *= weights[((self.weights_repeat ? 0 : channels.item) * channels.count + label) * self.rows.positions +
                        channels.position];

    const Normaliser normaliser(channels, x);
    const ComputeT of_label = channels.read(x, label);
    const ComputeT factor = scaled(self.factor, loss_scale) * weight;
    ComputeT loss = 0;
    int rivals = 0;
    MARVIN_EACH_CHANNEL(c, channels) {
      const ComputeT value = channels.read(x, c);
      const ComputeT target =
          (c == label ? 1 - self.smoothing : 0) + self.smoothing / static_cast<ComputeT>(channels.count);
      rivals += c != label && !(value < of_label);  // A tie or a NaN is no win.
      if (target > 0)
        loss -= target * (self.from_logits ? normaliser.log_probability(value) : std::log(greater(value, +kTiny)));
      if (!dx) continue;
      const ComputeT slope = self.from_logits ? normaliser.probability(value) - target
                             : value > kTiny  ? -target / value
                                              : 0;
      channels.put(dx, c, factor * slope);
    }
    if (dx) channels.clear_padding(dx);
    loss = team.sum(loss);
    const bool correct = team.sum(rivals) < self.top_k && is_finite(of_label);
    if (team.member == 0) scores[team.row] = {weight * loss, 1, correct ? weight : 0, static_cast<ComputeT>(!ignored)};
  }
};

}  // namespace marvin

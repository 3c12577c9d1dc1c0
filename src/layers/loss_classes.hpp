// The multinomial and hinge losses: one class for each item and position.
#pragma once

#include "loss_settings.hpp"

namespace marvin {

struct ClassLoss {
  using Mode = LossSettings::Mode;

  static constexpr ComputeT kTiny = std::numeric_limits<ComputeT>::min();

  ChannelRows rows{};
  Mode mode = Mode::Multinomial;
  bool from_logits = false;  // Otherwise from probabilities.
  IgnoredLabel ignores{};
  ComputeT smoothing = 0;
  Index top_k = 1;
  bool weights_repeat = false;  // The third input has one item.
  ComputeT factor = 1;

  MARVIN_HOST_DEVICE LossTerm term(ComputeT x, bool is_label, const Normaliser& normaliser) const {
    if (mode == Mode::HingeL1 || mode == Mode::HingeL2) {
      const ComputeT sign = is_label ? -1 : 1;
      const ComputeT excess = 1 + sign * x;
      if (excess <= 0) return {0, 0};
      return mode == Mode::HingeL1 ? LossTerm{excess, sign} : LossTerm{excess * excess, 2 * sign * excess};
    }
    const ComputeT target = (is_label ? 1 - smoothing : 0) + smoothing / static_cast<ComputeT>(rows.channels);
    if (from_logits)
      return {target > 0 ? -target * normaliser.log_probability(x) : 0, normaliser.probability(x) - target};
    return {target > 0 ? -target * std::log(greater(x, +kTiny)) : 0, x > kTiny ? -target / x : 0};
  }

  static MARVIN_HOST_DEVICE void row(Team team, const ClassLoss& self, In x, In labels, In weights,
                                     const ComputeT* class_weights, const ComputeT* loss_scale, Out dx,
                                     RowScore* scores, Fault bad_label) {
    const Channels channels(team, self.rows);
    const ComputeT given = labels[team.row];
    const bool in_range = is_class(given, channels.count);
    const bool ignored = self.ignores(given);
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
      const LossTerm term = self.term(value, c == label, normaliser);
      rivals += c != label && !(value < of_label);  // A tie or a NaN is no win.
      loss += term.loss;
      if (dx) channels.put(dx, c, factor * term.slope);
    }
    if (dx) channels.clear_padding(dx);
    loss = team.sum(loss);
    const bool correct = team.sum(rivals) < self.top_k && is_finite(of_label);
    if (team.member == 0) scores[team.row] = {weight * loss, 1, correct ? weight : 0, static_cast<ComputeT>(!ignored)};
  }

  static void connect(LossSettings& loss) {
    const Shape& shape = loss.in[0]->shape;
    const Value* weights = loss.in[2];
    loss.require_label_map();
    if (weights && weights->shape.count() != shape.count() && weights->shape.count() != shape.item_size()) {
      fail("the weights ", quote(weights->name), " are ", weights->shape, "; they must match the prediction ", shape,
           " or one item of it");
    }
    if (!loss.class_weights.empty() && std::ssize(loss.class_weights) != shape.channels()) {
      fail("\"loss_weights\" has ", loss.class_weights.size(), " values for ", shape.channels(), " classes");
    }
    if (loss.top_k > shape.channels())
      fail("\"top_k\" is ", loss.top_k, ", but there are ", shape.channels(), " classes");
    if (const auto* softmax = producer_of<Softmax>(loss.in[0]); softmax && loss.is_multinomial()) {
      loss.from_logits = true;
      loss.in[0] = softmax->in[0];
    }
  }

  static Value* score(const LossSettings& loss, Steps& steps) {
    const auto& in = loss.in;
    const Shape& shape = in[0]->shape;
    loss.check_label_file(shape.channels());
    const Grid grid = ChannelRows::grid(shape);
    const ClassLoss self{.rows = ChannelRows(shape),
                         .mode = loss.mode,
                         .from_logits = loss.from_logits,
                         .ignores = loss.ignored(),
                         .smoothing = loss.label_smoothing,
                         .top_k = loss.top_k,
                         .weights_repeat = in[2] && in[2]->shape.count() != shape.count(),
                         .factor = loss.factor(grid.rows)};
    Value* class_weights = loss.class_weights.empty() ? nullptr : steps.graph.table(loss.class_weights);
    Value* scores = steps.scratch(Format::array<RowScore>(grid.rows));
    steps.teams<row>(grid, self, in[0], in[1], in[2], class_weights, LossSettings::loss_scale(steps),
                     steps.gradient(in[0]), scores, loss.bad_label(shape.channels()));
    return scores;
  }
};

}  // namespace marvin

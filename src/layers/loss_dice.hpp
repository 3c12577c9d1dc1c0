// The Dice loss: how little each class's probabilities overlap its labels, however rare the class is.
#pragma once

#include "loss_settings.hpp"

namespace marvin {

// For each item and class, with t the indicator of that class: 1 - (2 * sum(p * t) + 1) / (sum(p) + sum(t) + 1).
struct DiceLoss {
  using Sums = Lanes<ComputeT, 2>;  // Of p * t, and of p + t.

  // The gradient of one item and class, where t is 1 and where it is 0.
  struct Slopes {
    ComputeT inside;
    ComputeT outside;
  };

  ChannelRows rows{};
  Divisor channels{};
  Index first_class = 0;  // A single channel is the probability of label 1.
  IgnoredLabel ignores{};

  MARVIN_HOST_DEVICE bool is_inside(ComputeT label, Index channel) const {
    return label == static_cast<ComputeT>(first_class + channel);
  }

  // A row is a position, and a column is an item and class.
  static MARVIN_HOST_DEVICE Sums overlap(Cell cell, const DiceLoss& self, In x, In labels, Fault bad_label) {
    const auto [item, channel] = self.channels.divide(cell.column);
    const ComputeT label = labels[item * self.rows.positions + cell.row];
    if (self.ignores(label)) return {};
    if (!is_class(label, self.first_class + self.channels)) bad_label.report(label);
    const ComputeT p = x(item, channel, cell.row);
    return self.is_inside(label, channel) ? Sums{{p, p + 1}} : Sums{{0, p}};
  }

  static MARVIN_HOST_DEVICE void finish(const Summed<Sums>& sum, ComputeT factor, const ComputeT* loss_scale,
                                        RowScore* scores, Slopes* slopes) {
    const ComputeT size = sum.total[1] + 1;
    const ComputeT dice = (2 * sum.total[0] + 1) / size;
    const ComputeT unit = scaled(factor, loss_scale) / size;
    scores[sum.column] = {1 - dice, 1};
    slopes[sum.column] = {unit * (dice - 2), unit * dice};
  }

  static MARVIN_HOST_DEVICE void pass_back(Team team, const DiceLoss& self, const Slopes* slopes, In labels, Out dx) {
    const Channels channels(team, self.rows);
    const ComputeT label = labels[team.row];
    MARVIN_EACH_CHANNEL(c, channels) {
      const Slopes own = slopes[channels.item * channels.count + c];
      channels.put(dx, c, self.ignores(label) ? 0 : self.is_inside(label, c) ? own.inside : own.outside);
    }
    channels.clear_padding(dx);
  }

  static void connect(LossSettings& loss) {
    if (loss.in[2] || !loss.class_weights.empty()) fail("Dice takes probabilities and labels, and no weights");
    loss.require_label_map();
  }

  static Value* score(const LossSettings& loss, Steps& steps) {
    const auto& in = loss.in;
    const Shape& shape = in[0]->shape;
    const Grid grid{shape.positions(), shape.items() * shape.channels()};
    const DiceLoss self{ChannelRows(shape), shape.channels(), shape.channels() == 1 ? 1 : 0, loss.ignored()};
    Value* scores = steps.scratch(Format::array<RowScore>(grid.columns));
    Value* slopes = steps.scratch(Format::array<Slopes>(grid.columns));
    steps.sums(grid, steps.bind<overlap>(self, in[0], in[1], loss.bad_label(self.first_class + shape.channels())),
               steps.bind<finish>(loss.factor(grid.columns), LossSettings::loss_scale(steps), scores, slopes));
    if (Value* dx = steps.gradient(in[0])) steps.teams<pass_back>(ChannelRows::grid(shape), self, slopes, in[1], dx);
    return scores;
  }
};

}  // namespace marvin

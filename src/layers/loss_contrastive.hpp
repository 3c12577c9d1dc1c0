// The contrastive loss: draws similar pairs of items together, and pushes the others a margin apart.
#pragma once

#include "loss_settings.hpp"

namespace marvin {

struct ContrastiveLoss {
  Index item_size = 0;
  ComputeT margin = 1;
  ComputeT factor = 1;

  static MARVIN_HOST_DEVICE void pair(Team team, const ContrastiveLoss& self, In a, In b, In similarity,
                                      const ComputeT* loss_scale, Out da, Out db, RowScore* scores) {
    constexpr auto kGuard = static_cast<ComputeT>(1e-4);  // The original's, against dividing by a distance of zero.
    const Index first = team.row * self.item_size + team.member;
    const Index end = (team.row + 1) * self.item_size;
    ComputeT squared = 0;
    for (Index i = first; i < end; i += team.size) squared += (a[i] - b[i]) * (a[i] - b[i]);
    squared = team.sum(squared);

    const ComputeT distance = std::sqrt(squared);
    const ComputeT shortfall = greater<ComputeT>(self.margin - distance, 0);
    const ComputeT y = similarity[team.row];
    if (team.member == 0) scores[team.row] = {(y * squared + (1 - y) * shortfall * shortfall) / 2, 1};

    const ComputeT pull = scaled(self.factor, loss_scale) * (y - (1 - y) * shortfall / (distance + kGuard));
    for (Index i = first; i < end; i += team.size) {
      if (da) da.put(i, pull * (a[i] - b[i]));
      if (db) db.put(i, pull * (b[i] - a[i]));
    }
  }

  static void connect(LossSettings& loss) {
    const Value* similarity = loss.in[2];
    if (!similarity) fail("Contrastive takes 3 inputs: two embeddings and their similarity");
    loss.require_same_shape(loss.in[1]);
    if (similarity->shape.count() == loss.in[0]->shape.items()) return;
    fail("the similarities ", quote(similarity->name), " are ", similarity->shape, "; the embeddings ",
         loss.in[0]->shape, " need one for each item");
  }

  static Value* score(const LossSettings& loss, Steps& steps) {
    const auto& in = loss.in;
    const Grid grid{in[0]->shape.items(), in[0]->shape.item_size()};
    Value* scores = steps.scratch(Format::array<RowScore>(grid.rows));
    steps.teams<pair>(grid, ContrastiveLoss{grid.columns, loss.margin, loss.factor(grid.rows)}, in[0], in[1], in[2],
                      LossSettings::loss_scale(steps), steps.gradient(in[0]), steps.gradient(in[1]), scores);
    return scores;
  }
};

}  // namespace marvin

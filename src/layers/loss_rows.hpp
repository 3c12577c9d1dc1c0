// What every kind of loss does alike: a team works on a row, writes its gradient and leaves a score, and the scores
// of the real rows are added to the layer's tally.
#pragma once

#include "softmax.hpp"

namespace marvin {

// What one number adds to a loss, and the derivative of that.
struct LossTerm {
  ComputeT loss;
  ComputeT slope;
};

struct alignas(4 * sizeof(ComputeT)) RowScore {
  ComputeT loss;
  ComputeT count;  // What the loss is the mean over.
  ComputeT correct = 0;
  ComputeT scored = 0;  // What the accuracy is the mean over.
};

struct Scoring {
  using Sums = Lanes<double, 4>;

  Index rows_per_item;
  Index items;
  Index batch_size;
  Index period;  // The tally starts again every so many batches; with 0, only when the host clears it.

  static MARVIN_HOST_DEVICE Sums of_row(Index row, const Scoring& self, const RowScore* scores,
                                        const Index* real_items) {
    if (real_items && row >= real_rows(self.items, *real_items, self.batch_size) * self.rows_per_item) return {};
    const RowScore score = scores[row];
    return {{score.loss, score.count, score.correct, score.scored}};
  }

  static MARVIN_HOST_DEVICE void add_up(Summed<Sums> sum, const Scoring& self, const Index* batch, Tally* tally) {
    const bool restarts = self.period > 0 && *batch % self.period == 0;
    if (!restarts) sum.total += {{tally->loss, tally->count, tally->correct, tally->scored}};
    *tally = {sum.total[0], sum.total[1], sum.total[2], sum.total[3]};
  }

  static void add_to(Value* tally, Steps& steps, Value* scores, const Value& prediction) {
    const Index rows = scores->shape.items();
    const Source* source = prediction.source;
    const Scoring self{rows / prediction.shape.items(), prediction.shape.items(), source ? source->batch_size : 1,
                       steps.graph.trains() ? steps.train_iter : 0};
    steps.sums({rows}, steps.bind<of_row>(self, scores, source ? source->real_items : nullptr),
               steps.bind<add_up>(self, steps.graph.clock(), tally));
  }
};

// The factor of a loss's gradient: its weight over its count, times the loss scale.
MARVIN_HOST_DEVICE inline ComputeT scaled(ComputeT factor, const ComputeT* loss_scale) {
  return loss_scale ? factor * *loss_scale : factor;
}

}  // namespace marvin

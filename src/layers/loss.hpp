// Loss: what training lowers and testing reports.
#pragma once

#include "loss_classes.hpp"
#include "loss_contrastive.hpp"
#include "loss_dice.hpp"
#include "loss_pointwise.hpp"

namespace marvin {

struct Loss : LossSettings {
  struct Family {
    Layout prediction;
    Layout others;
    void (*connect)(LossSettings& loss);
    Value* (*score)(const LossSettings& loss, Steps& steps);  // Writes the gradients too. Returns the RowScores.
  };

  Value* tally = nullptr;

  Family family() const {
    if (has_accuracy()) return {Layout::Any, Layout::Dense, ClassLoss::connect, ClassLoss::score};
    if (mode == Mode::Dice) return {Layout::Any, Layout::Dense, DiceLoss::connect, DiceLoss::score};
    if (mode == Mode::Contrastive)
      return {Layout::Dense, Layout::Dense, ContrastiveLoss::connect, ContrastiveLoss::score};
    return {Layout::Any, Layout::Any, PointwiseLoss::connect, PointwiseLoss::score};
  }

  Layout wants(std::size_t i) const override { return i == 0 ? family().prediction : family().others; }

  void connect(Graph& graph) override {
    in.resize(3);
    check_keys();
    family().connect(*this);
    tally = graph.model.shared(text("tally/", +graph.phase, '/', entry->index), Format::array<Tally>(1));
    graph.meters.push_back({entry, loss_weight, has_accuracy(), tally});
  }

  // The same steps give the loss and its gradient, so in training they wait until backward.
  void forward(Steps& steps) override {
    if (!steps.graph.trains()) backward(steps);
  }

  void backward(Steps& steps) override {
    Value* scores = family().score(*this, steps);
    steps.begin(this, "tally");
    Scoring::add_to(tally, steps, scores, *in[0]);
  }
};

inline const Register<Loss> kLoss{
    "Loss",
    {.doc = "Takes a prediction, its labels or targets, and optional weights. Contrastive takes two embeddings and "
            "their similarity, 1 or 0. Dice takes probabilities and a label map; a single channel is the probability "
            "of label 1. Hinge and sigmoid modes take raw scores. Every loss is a mean over the batch.",
     .min_inputs = 2,
     .max_inputs = 3,
     .outputs = LayerType::Outputs::None}};

}  // namespace marvin

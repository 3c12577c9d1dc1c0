// Loss: what training lowers and testing reports.
#pragma once

#include "loss_classes.hpp"
#include "loss_pointwise.hpp"

namespace marvin {

struct Loss : Layer {
  enum class Mode : std::uint8_t { StableSoftmax, Multinomial, SmoothL1, Euclidean };

  Mode mode = Mode::StableSoftmax;
  double loss_weight = 1;
  std::vector<ComputeT> class_weights;
  ClassLoss classes;
  Value* tally = nullptr;

  void describe(Attributes& attributes) override {
    attributes.choose("mode", mode,
                      {"MultinomialLogistic_StableSoftmax", "MultinomialLogistic", "SmoothL1", "EuclideanSSE"},
                      {.doc = "The kind of loss.", .required = "\"EuclideanSSE\""});
    attributes.add("loss_weight", loss_weight, {.doc = "Multiplies the gradient, but not the reported loss."});
    attributes.add("loss_weights", class_weights, {.doc = "Multinomial: a weight for each class."});
    attributes.ignore({"stable_gradient"});
  }

  bool has_classes() const { return mode <= Mode::Multinomial; }
  Layout wants(std::size_t i) const override { return i > 0 && has_classes() ? Layout::Dense : Layout::Any; }

  void connect(Graph& graph) override {
    in.resize(3);
    has_classes() ? connect_classes() : connect_pointwise();
    tally = graph.model.shared(text("tally/", +graph.phase, '/', entry->index), Format::array<Tally>(1));
    graph.meters.push_back({entry, loss_weight, has_classes(), tally});
  }

  void connect_classes() {
    const Shape& shape = in[0]->shape;
    if (in[1]->shape.count() != shape.items() * shape.positions() || in[1]->shape.items() != shape.items()) {
      fail("the labels ", quote(in[1]->name), " are ", in[1]->shape, "; the prediction ", shape,
           " needs one class number for each item and position");
    }
    classes.weights_repeat = in[2] && in[2]->shape.count() != shape.count();
    if (classes.weights_repeat && in[2]->shape.count() != shape.item_size()) {
      fail("the weights ", quote(in[2]->name), " are ", in[2]->shape, "; they must match the prediction ", shape,
           " or one item of it");
    }
    if (!class_weights.empty() && std::ssize(class_weights) != shape.channels()) {
      fail("\"loss_weights\" has ", class_weights.size(), " values for ", shape.channels(), " classes");
    }
    if (const auto* softmax = producer_of<Softmax>(in[0])) {
      classes.from_logits = true;
      in[0] = softmax->in[0];
    }
  }

  void connect_pointwise() const {
    for (const Value* other : {in[1], in[2]}) {
      if (!other || other->shape.extended_to(kMaxRank) == in[0]->shape.extended_to(kMaxRank)) continue;
      fail(quote(other->name), " is ", other->shape, ", but the prediction ", quote(in[0]->name), " is ", in[0]->shape);
    }
  }

  // One kernel gives the loss and its gradient, so in training it waits until backward.
  void forward(Steps& steps) override {
    if (!steps.graph.trains()) backward(steps);
  }

  void backward(Steps& steps) override {
    const Shape& shape = in[0]->shape;
    const Grid grid = ChannelRows::grid(shape);
    Value* scores = steps.scratch(Format::array<RowScore>(grid.rows));
    Value* dx = steps.gradient(in[0]);
    Value* scale = dx ? steps.graph.model.loss_scale() : nullptr;
    const auto per = [&](Index count) { return static_cast<ComputeT>(loss_weight / static_cast<double>(count)); };
    if (has_classes()) {
      classes.rows = ChannelRows(shape);
      classes.factor = per(grid.rows);
      steps.teams<ClassLoss::row>(
          grid, classes, in[0], in[1], in[2], class_weights.empty() ? nullptr : steps.graph.table(class_weights), scale,
          dx, scores, text("label {} in ", quote(in[1]->name), " is not a whole number in 0..", shape.channels() - 1));
    } else {
      const auto kind = mode == Mode::SmoothL1 ? PointwiseLoss::Kind::SmoothL1 : PointwiseLoss::Kind::Euclidean;
      steps.teams<PointwiseLoss::row>(grid, PointwiseLoss{ChannelRows(shape), kind, per(shape.count())}, in[0], in[1],
                                      in[2], scale, dx, scores);
    }
    steps.begin(this, "tally");
    Scoring::add_to(tally, steps, scores, *in[0]);
  }
};

inline const Register<Loss> kLoss{
    "Loss",
    {.doc = "Takes a prediction, its labels or targets, and optional weights. Every loss is a mean over the batch.",
     .min_inputs = 2,
     .max_inputs = 3,
     .outputs = LayerType::Outputs::None}};

}  // namespace marvin

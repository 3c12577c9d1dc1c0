// The keys and inputs of a Loss layer, as each family of losses sees them.
#pragma once

#include "data_origin.hpp"
#include "loss_rows.hpp"

namespace marvin {

// Picks out the labels that take no part in a loss.
struct IgnoredLabel {
  bool exists = false;
  ComputeT value = 0;

  MARVIN_HOST_DEVICE bool operator()(ComputeT label) const { return exists && label == value; }
};

MARVIN_HOST_DEVICE inline bool is_class(ComputeT label, Index classes) {
  return label >= 0 && label < static_cast<ComputeT>(classes) && label == std::floor(label);
}

struct LossSettings : Layer {
  enum class Mode : std::uint8_t {
    StableSoftmax,
    Multinomial,
    HingeL1,
    HingeL2,
    SmoothL1,
    Euclidean,
    SigmoidCrossEntropy,
    Contrastive,
    Dice
  };

  Mode mode = Mode::StableSoftmax;
  double loss_weight = 1;
  std::vector<ComputeT> class_weights;
  std::vector<int> ignore_label;
  ComputeT label_smoothing = 0;
  Index top_k = 1;
  ComputeT margin = 1;

  bool from_logits = false;  // The Softmax before a multinomial loss has been taken into it.

  void describe(Attributes& attributes) override {
    attributes.choose("mode", mode,
                      {"MultinomialLogistic_StableSoftmax", "MultinomialLogistic", "HingeL1", "HingeL2", "SmoothL1",
                       "EuclideanSSE", "SigmoidCrossEntropy", "Contrastive", "Dice"},
                      {.doc = "The kind of loss.", .required = "\"EuclideanSSE\""});
    attributes.add("loss_weight", loss_weight, {.doc = "Multiplies the gradient, but not the reported loss."});
    attributes.add("loss_weights", class_weights, {.doc = "Multinomial and hinge: a weight for each class."});
    attributes.add("ignore_label", ignore_label,
                   {.doc = "Multinomial, hinge, sigmoid and Dice: one label, such as 255, that gives no loss and no "
                           "gradient. The mean is still over the full count."});
    attributes.add(
        "label_smoothing", label_smoothing,
        {.doc = "Multinomial: the share of the target that is spread over all classes.", .min = 0, .max = 1});
    attributes.add("top_k", top_k,
                   {.doc = "Multinomial and hinge: a label among this many best classes counts as correct.", .min = 1});
    attributes.add("margin", margin, {.doc = "Contrastive: the distance that dissimilar pairs are pushed to."});
    attributes.ignore({"stable_gradient"});
  }

  bool is_multinomial() const { return mode <= Mode::Multinomial; }
  bool has_accuracy() const { return mode <= Mode::HingeL2; }

  void check_keys() const {
    const bool has_labels = has_accuracy() || mode == Mode::SigmoidCrossEntropy || mode == Mode::Dice;
    if (ignore_label.size() > 1) fail("\"ignore_label\" takes one label, not ", ignore_label.size());
    if (!ignore_label.empty() && !has_labels) fail("\"ignore_label\" needs a multinomial, hinge, sigmoid or Dice mode");
    if (label_smoothing > 0 && !is_multinomial()) fail("\"label_smoothing\" needs a multinomial mode");
    if (top_k > 1 && !has_accuracy()) fail("\"top_k\" needs a multinomial or hinge mode");
  }

  void require_label_map() const {
    const Shape& shape = in[0]->shape;
    if (in[1]->shape.count() == shape.items() * shape.positions() && in[1]->shape.items() == shape.items()) return;
    fail("the labels ", quote(in[1]->name), " are ", in[1]->shape, "; the prediction ", shape,
         " needs one class number for each item and position");
  }

  void require_same_shape(const Value* other) const {
    if (!other || other->shape.extended_to(kMaxRank) == in[0]->shape.extended_to(kMaxRank)) return;
    fail(quote(other->name), " is ", other->shape, ", but the prediction ", quote(in[0]->name), " is ", in[0]->shape);
  }

  std::string bad_label(Index classes, const std::string& label = "{}") const {
    return text("label ", label, " in ", Origin(in[1]).name(), " is not a whole number in 0..", classes - 1,
                "; classes count from 0");
  }

  // Before the run, which might not reach a rare bad label for hours. Label maps are too large for that.
  void check_label_file(Index classes) const {
    Origin(in[1]).for_each_label([&](Index item, ComputeT label) {
      if (!is_class(label, classes) && !ignored()(label))
        fail("item ", item, ": ", bad_label(classes, exact_text(label)));
    });
  }

  IgnoredLabel ignored() const {
    return ignore_label.empty() ? IgnoredLabel{} : IgnoredLabel{true, static_cast<ComputeT>(ignore_label.front())};
  }

  // The gradient's factor, for a mean over `count` terms.
  ComputeT factor(Index count) const { return static_cast<ComputeT>(loss_weight / static_cast<double>(count)); }
  static Value* loss_scale(Steps& steps) { return steps.graph.trains() ? steps.graph.model.loss_scale() : nullptr; }
};

}  // namespace marvin

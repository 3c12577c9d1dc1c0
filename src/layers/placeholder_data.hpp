// PlaceHolderData: a batch that a host program writes, or else a data set that --input or --shape supplies.
#pragma once

#include "data.hpp"

namespace marvin {

struct PlaceHolderData : DataLayer {
  Shape shape;
  std::string mean_file;

  // The memory that a host program writes. It outlasts every plan.
  static std::string key(Phase phase, const std::string& response) { return text("input/", +phase, '/', response); }

  void describe(Attributes& attributes) override {
    attributes.add("dim", shape,
                   {.doc = "The shape of a batch.", .min = 1, .max = kMaxAxis, .required = "[1, 3, 227, 227]"});
    attributes.add("file_mean", mean_file, {.doc = "For a host program. It is neither opened nor subtracted."});
  }

  Column open(Model& /*model*/, std::size_t output) override {
    fail("--input gives no file for its output ", quote(entry->out[output]));
  }

  void connect(Graph& graph) override {
    const Options& options = graph.model.options;
    const auto is_input = [&](const std::string& name) { return options.inputs.contains(name); };
    batch_size = shape.items();
    if (given_shape(options) || std::any_of(entry->out.begin(), entry->out.end(), is_input))
      return DataLayer::connect(graph);
    shape.check_limits();
    shape = shape.extended_to(2);
    for (std::size_t i = 0; i < out.size(); ++i) {
      if (!out[i]) continue;
      out[i]->set(Format::dense(i == 0 ? shape : Shape{batch_size}.extended_to(shape.rank())));
      out[i]->base = graph.model.shared(key(graph.data_phase, out[i]->name), *out[i]);
      out[i]->field.resize(shape.spatial().size());
    }
  }

  void forward(Steps& steps) override {
    if (source) DataLayer::forward(steps);
  }
};

inline const Register<PlaceHolderData> kPlaceHolderData{
    "PlaceHolderData",
    data_layer_type("A batch for a host program to write; zeros until then. Further outputs hold a number per item. "
                    "With --input it serves that file in batches of dim[0].",
                    Testing)};

}  // namespace marvin

// Tensor and Constant: the same exact values in every batch. They are no data set, so they never end a test.
#pragma once

#include "data.hpp"

namespace marvin {

struct FixedData : Layer {
  virtual Record content(const Model& model, std::size_t output) const = 0;

  void connect(Graph& graph) override {
    const Options& options = graph.model.options;
    for (std::size_t i = 0; i < out.size(); ++i) {
      if (!out[i]) continue;
      const std::string& name = entry->out[i];
      if (options.inputs.contains(name)) {
        fill_from(read_tensor(options.inputs.at(name)), *out[i]);
      } else if (options.shapes.contains(name)) {
        out[i]->set(Format::dense(options.shapes.at(name), kCompute));
        out[i]->lasting = true;
      } else {
        fill_from(content(graph.model, i), *out[i]);
      }
      out[i]->shape = out[i]->shape.extended_to(2);
    }
  }

  void forward(Steps& /*steps*/) override {}
};

struct TensorData : FixedData {
  Names files;

  void describe(Attributes& attributes) override {
    attributes.add("files", files, {.doc = "A .tensor or .npy file for each output.", .required = R"(["a.tensor"])"});
  }

  Record content(const Model& model, std::size_t output) const override {
    if (files.size() != out.size()) fail("it names ", files.size(), " files for ", out.size(), " outputs");
    return read_tensor(model.file.locate(files[output]));
  }
};

struct ConstantData : FixedData {
  std::vector<ComputeT> numbers;

  void describe(Attributes& attributes) override {
    attributes.add("data", numbers, {.doc = "The numbers.", .required = "[0, 9, 9]"});
  }

  Record content(const Model& /*model*/, std::size_t /*output*/) const override {
    if (out.size() != 1) fail("it takes one output, but \"out\" has ", out.size());
    return Record::of("", kCompute, {std::ssize(numbers), 1, 1}, numbers);
  }
};

inline const Register<TensorData> kTensor{
    "Tensor", data_layer_type("Outputs each file's whole tensor in every batch.", TrainingTesting)};

inline const Register<ConstantData> kConstant{
    "Constant", data_layer_type("Outputs a list of numbers, as [length, 1, 1], in every batch.", TrainingTesting)};

inline bool is_data_set(const LayerEntry& entry) {
  return entry.is_data() && dynamic_cast<FixedData*>(entry.type->make().get()) == nullptr;
}

inline bool has_data(const NetFile& file, Phase phase) {
  return std::any_of(file.layers().begin(), file.layers().end(),
                     [&](const LayerEntry& entry) { return entry.runs_in(phase) && is_data_set(entry); });
}

}  // namespace marvin

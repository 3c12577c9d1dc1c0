// MemoryData and DiskData: items from tensor files. They differ only in how a pass over the data ends.
#pragma once

#include "data.hpp"

namespace marvin {

struct MemoryData : DataLayer {
  Names files;
  std::string label_file;

  void describe(Attributes& attributes) override {
    attributes.add(
        "file_data", files,
        {.doc = "A .tensor or .npy file for each output.", .required = R"(["images.tensor", "labels.tensor"])"});
    attributes.add("file_label", label_file, {.doc = "One more file, for the last output."});
    DataLayer::describe(attributes);
  }

  Column open(Model& model, std::size_t output) override {
    const std::size_t count = files.size() + !label_file.empty();
    if (count != out.size()) fail("it names ", count, " files for ", out.size(), " outputs");
    return open_file(model, output < files.size() ? files[output] : label_file);
  }
};

inline const Register<MemoryData> kMemoryData{
    "MemoryData",
    {.doc = "Serves batches from files of any element type, as (x - file_mean) * scale - mean. "
            "A pass of training serves as many whole batches as there are.",
     .min_inputs = 0,
     .max_inputs = 0,
     .outputs = LayerType::Outputs::Many,
     .phase = Training}};

}  // namespace marvin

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

struct DiskData : MemoryData {
  DiskData() { wraps = true; }

  // Labels get the rank of the data.
  Column open(Model& model, std::size_t output) override {
    Column column = MemoryData::open(model, output);
    if (output < files.size() || !out[0]) return column;
    if (Shape& shape = column.items.shape; !shape.empty()) shape = shape.extended_to(columns[0].items.shape.rank());
    return column;
  }
};

inline const Register<MemoryData> kMemoryData{
    "MemoryData", data_layer_type("Serves batches from files of any element type, as (x - file_mean) * scale - mean. "
                                  "A pass of training serves as many whole batches as there are.",
                                  Training)};

inline const Register<DiskData> kDiskData{
    "DiskData", data_layer_type("As MemoryData, but batches run on across the end of the data, so no item is left "
                                "over. Both stream files that are too large for the GPU, or for memory.",
                                Training)};

}  // namespace marvin

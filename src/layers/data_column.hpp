// All the items of one output of a data layer, and where the device finds them.
#pragma once

#include "data_stream.hpp"

namespace marvin {

struct Column {
  enum class Content : std::uint8_t { Real, Noise, Zeros };

  Record items;        // Real ones without data come from the layer's read().
  std::string file{};  // For messages.
  Record mean{};       // Of one item, if it has data.
  Content content = Content::Real;

  static Column at(const std::string& path) { return {read_tensor(path), path}; }

  // For --shape: a few batches of bytes, as images are stored.
  static Column made_up(const Shape& batch, Content content) {
    constexpr Index kBatches = 4;
    return {{"", Element::UInt8, batch.with(0, kBatches * batch.items())}, "--shape", {}, content};
  }

  bool is_real() const { return content == Content::Real; }
  std::string key() const { return "data/" + real_path(file); }

  // Null on the CPU, which reads a file where it is mapped.
  Value* store_whole(Graph& graph) const {
    if (!is_real()) return store_made_up(graph);
    if (!graph.model.device.is_gpu()) return nullptr;
    Value* store = graph.model.shared(key(), Format::dense(items.shape, items.element));
    store->initialise = [record = items](const Device& device, Value& self) {
      device.copy(self.start, record.data, record.bytes());
    };
    return store;
  }

  Value* store_ring(Graph& graph, Index batch_size) const {
    return graph.lasting(Format::dense(items.shape.with(0, DataStream::kDepth * batch_size), items.element));
  }

 private:
  Value* store_made_up(Graph& graph) const {
    Value* store = graph.table<std::uint8_t>(items.bytes(), [count = items.bytes(), noisy = content == Content::Noise] {
      std::vector<std::uint8_t> bytes(count);
      for (Index i = 0; noisy && i < count; ++i) bytes[i] = static_cast<std::uint8_t>(Random{}.bits(i));
      return bytes;
    });
    store->name = "data/made up";
    return store;
  }
};

// A lasting ComputeT copy of a record.
inline void fill_from(const Record& record, Value& value) {
  value.set(Format::dense(record.shape, kCompute));
  value.lasting = true;
  value.initialise = [record](const Device& device, Value& self) { upload(device, record, self); };
}

}  // namespace marvin

// What every layer with a data set shares. One of them only has to say what its items are.
#pragma once

#include "../steps/convert.hpp"
#include "data_axes.hpp"
#include "data_settings.hpp"
#include "data_unfold.hpp"

namespace marvin {

// How a layer without inputs registers.
constexpr LayerType data_layer_type(const char* doc, Phase phase) noexcept {
  return {.doc = doc, .min_inputs = 0, .max_inputs = 0, .outputs = LayerType::Outputs::Many, .phase = phase};
}

struct DataLayer : Layer {
  Index batch_size = 64;
  bool shuffles = true;
  bool streams = false;
  bool wraps = false;
  DataSettings settings;

  // One of each per output.
  std::vector<Column> columns;
  std::vector<Gather> gathers;
  std::vector<Value*> stores;
  std::vector<Value*> mean_values;
  std::map<std::size_t, Window> unfolded;  // The outputs that a rewrite has packed by windows.

  DataOrder order;
  Source* source = nullptr;
  bool streaming = false;

  // Called only for the outputs that the command needs and that the caller has not replaced.
  virtual Column open(Model& model, std::size_t output) = 0;

  // Writes one item of each column that has no data of its own, where its target is not null.
  // It is called on several threads at once. `random` differs each time that the item is served.
  virtual void read(Index /*item*/, Random /*random*/, const std::vector<char*>& /*targets*/) const {}

  void describe(Attributes& attributes) override {
    attributes.add("batch_size", batch_size, {.doc = "Items in a batch.", .min = 1, .max = kMaxAxis});
    attributes.add("random", shuffles, {.doc = "Shuffles for each pass of training. Testing is always in order."});
    settings.describe(attributes);
    attributes.add("stream", streams, {.doc = "Reads batches from the host even if the data would fit on the GPU."});
  }

  static Column open_file(const Model& model, const std::string& name) { return Column::at(model.file.locate(name)); }

  void connect(Graph& graph) override {
    open_columns(graph);
    const Index items = leading().items.shape.items();
    order = {items, batch_size, graph.model.random(*entry, "order"), graph.trains(), shuffles, wraps, settings.mirrors};
    if (graph.trains()) order.shard = graph.model.shard;
    source = &graph.sources.emplace_back(Source{entry, items, batch_size});
    if (!graph.trains()) source->real_items = graph.add_value(Format::array<Index>(1));
    if (graph.trains() && !shuffles && !wraps && items > batch_size && items % batch_size != 0) {
      graph.model.notice_once(text(entry->place(), ": warning: without shuffling, the last ", items % batch_size,
                                   " items are left over and never trained on"));
    }
    gathers.resize(out.size());
    mean_values.resize(out.size());
    for (std::size_t i = 0; i < out.size(); ++i) {
      if (out[i]) connect_output(graph, i);
    }
    store_columns(graph);
  }

  const Column& leading() const { return columns[std::find_if(out.begin(), out.end(), std::identity()) - out.begin()]; }

  // What --shape says of the first output that it names, or null. It replaces the files of all outputs.
  const Shape* given_shape(const Options& options) const {
    for (const std::string& name : entry->out) {
      if (options.shapes.contains(name)) return &options.shapes.at(name);
    }
    return nullptr;
  }

  Column column_for(Model& model, std::size_t output) {
    const Options& options = model.options;
    const std::string& name = entry->out[output];
    if (options.inputs.contains(name)) return Column::at(options.inputs.at(name));
    if (!given_shape(options)) return open(model, output);
    // Zero is a valid label, flag and index, whatever the net.
    const Shape shape = options.shapes.contains(name) ? options.shapes.at(name).with(0, batch_size) : Shape{batch_size};
    const bool is_image = output == 0 && shape.item_size() > 1 && !contains(options.labels, name);
    return Column::made_up(shape, is_image ? Column::Content::Noise : Column::Content::Zeros);
  }

  void open_columns(Graph& graph) {
    Model& model = graph.model;
    if (const Shape* given = given_shape(model.options)) batch_size = given->items();
    batch_size = lesser(batch_size, model.batch_limit);
    columns.resize(out.size());
    for (std::size_t i = 0; i < out.size(); ++i) {
      if (!out[i]) continue;
      columns[i] = column_for(model, i);
      Shape& shape = columns[i].items.shape;
      if (shape.empty() || shape.count() == 0) fail(quote(columns[i].file), " holds no items: its shape is ", shape);
      if (&columns[i] != &leading()) match_label_map(shape, leading().items.shape);
      find_channels(graph, *entry, entry->out[i], columns[i]);
      shape = shape.extended_to(greater(2, shape.item_size() == 1 ? leading().items.shape.rank() : 0));
      if (shape.items() == leading().items.shape.items()) continue;
      fail(quote(columns[i].file), " has ", shape.items(), " items, but ", quote(leading().file), " has ",
           leading().items.shape.items());
    }
  }

  void connect_output(Graph& graph, std::size_t i) {
    const Record& items = columns[i].items;
    const Shape stored = items.shape.spatial();
    const bool is_image = stored == leading().items.shape.spatial() && (i == 0 || stored.count() > 1);
    const Shape shape(batch_size, items.shape.channels(), is_image ? settings.cropped(columns[i]) : stored);
    gathers[i] = {items.element, items.shape.item_size(), shape.item_size()};
    if (is_image) settings.set_up_crop(gathers[i], order, stored, shape.spatial());
    mean_values[i] = settings.set_up_values(graph, gathers[i], columns[i], i);
    out[i]->set(Format::dense(shape, kCompute));  // Exact, in case they are labels.
    out[i]->source = source;
    out[i]->field.resize(stored.size());
  }

  // Data stays on the GPU, in its file's type, while all of it takes at most a quarter of the card.
  bool must_stream(Model& model) const {
    Index bytes = 0;
    const auto& shared = model.shared_values();
    for (auto held = shared.lower_bound("data/"); held != shared.end() && held->first.starts_with("data/"); ++held)
      bytes += held->second.bytes();
    for (std::size_t i = 0; i < out.size(); ++i) {
      if (!out[i]) continue;
      if (!columns[i].items.data) return true;
      if (!shared.contains(columns[i].key())) bytes += columns[i].items.bytes();
    }
    return streams || (model.device.is_gpu() && bytes > model.data_budget);
  }

  void store_columns(Graph& graph) {
    streaming = !given_shape(graph.model.options) && must_stream(graph.model);
    stores.resize(out.size());
    for (std::size_t i = 0; i < out.size(); ++i) {
      if (out[i]) stores[i] = streaming ? columns[i].store_ring(graph, batch_size) : columns[i].store_whole(graph);
    }
    if (!streaming) return;
    graph.feeds.push_back(std::make_unique<DataStream>(graph.model.device, stores, batch_size,
                                                       std::bind_front(&DataLayer::stream_item, this)));
  }

  void stream_item(Index batch, Index slot, std::vector<char*> targets) const {
    const Index item = order.item(batch, slot);
    if (item == Pick::kZeros) return;
    for (std::size_t i = 0; i < targets.size(); ++i) {
      const Record& items = columns[i].items;
      if (targets[i] && items.data)
        std::memcpy(std::exchange(targets[i], nullptr), items.data + item * items.item_bytes(), items.item_bytes());
    }
    read(item, order.random.fork(order.trains ? order.served(batch, slot) : item), targets);
  }

  static MARVIN_HOST_DEVICE void choose(Index slot, const DataOrder& order, bool streaming, const Index* batch,
                                        Pick* picks, Index* real_items) {
    Pick pick = order.pick(*batch, slot);
    if (streaming && pick.item != Pick::kZeros) pick.item = *batch % DataStream::kDepth * order.batch_size + slot;
    picks[slot] = pick;
    if (real_items && slot == 0) *real_items = order.real_items(*batch);
  }

  // In testing, unfolding can tell its own items, which spares a tiny net a launch.
  bool needs_picks(const Graph& graph) const {
    const auto used =
        std::count_if(out.begin(), out.end(), [](const Value* value) { return value && !value->consumers.empty(); });
    return graph.trains() || streaming || !graph.meters.empty() || used > std::ssize(unfolded);
  }

  void forward(Steps& steps) override {
    Value* picks = needs_picks(steps.graph) ? steps.scratch(Format::array<Pick>(batch_size)) : nullptr;
    if (picks) steps.each<choose>({batch_size}, order, streaming, steps.graph.clock(), picks, source->real_items);
    for (std::size_t i = 0; i < out.size(); ++i) {
      if (!out[i] || out[i]->consumers.empty()) continue;
      Gather gather = gathers[i];
      gather.will_narrow =
          unfolded.contains(i) || std::any_of(out[i]->consumers.begin(), out[i]->consumers.end(),
                                              [](const Layer* layer) { return layer->narrows_input(); });
      const char* mapped = stores[i] ? nullptr : columns[i].items.data;
      const std::string complaint = quote(columns[i].file) + " gives" + kOutOfRange;
      if (unfolded.contains(i)) {
        Unfolding(unfolded.at(i), gather, order)
            .add_step(steps, picks, picks ? nullptr : steps.graph.clock(), stores[i], mapped, mean_values[i], out[i],
                      complaint);
        continue;
      }
      const Index threads = gather.share_out();
      steps.each<Gather::run>({batch_size, threads}, gather, picks, stores[i], mapped, mean_values[i], out[i],
                              complaint);
    }
  }
};

}  // namespace marvin

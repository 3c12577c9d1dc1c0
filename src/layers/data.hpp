// What every layer with a data set shares. One of them only has to say what its items are.
#pragma once

#include "../steps/convert.hpp"
#include "data_gather.hpp"
#include "data_stream.hpp"

namespace marvin {

struct DataLayer : Layer {
  // All the items of one output.
  struct Column {
    Record items;         // Without data, read() supplies them.
    std::string file{};   // For messages.
    bool random = false;  // Made up, for --shape.
  };

  Index batch_size = 64;
  bool shuffles = true;
  bool mirrors = false;
  bool streams = false;
  bool wraps = false;
  Shape crop;
  Shape crop_padding{0};
  Names mean_files;
  std::vector<ComputeT> scales;
  std::vector<ComputeT> means;

  std::vector<Column> columns;
  std::vector<Gather> gathers;
  std::vector<Value*> stores;  // Null on the CPU, which reads a file where it is mapped.
  std::vector<Value*> mean_values;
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
    attributes.add("file_mean", mean_files,
                   {.doc = "Per output, a file with one item, of the full or the cropped size, to subtract."});
    attributes.add("scale", scales, {.doc = "Per output, a factor that follows."});
    attributes.add("mean", means, {.doc = "Per output, a number to subtract last."});
    attributes.add(
        "size_crop", crop,
        {.doc =
             "Crops the outputs that have the first one's spatial size: at random in training, centrally in testing.",
         .min = 1,
         .max = WindowSettings::kLargest});
    attributes.add("crop_padding", crop_padding,
                   {.doc = "Zeros around each item that a random crop may reach into.",
                    .min = 0,
                    .max = WindowSettings::kLargest});
    attributes.add("mirror", mirrors, {.doc = "In training, flips half of those items along the second spatial axis."});
    attributes.add("stream", streams, {.doc = "Reads batches from the host even if the data would fit on the GPU."});
  }

  static Column open_file(const Model& model, const std::string& name) {
    const std::string path = model.file.locate(name);
    return {read_tensor(path), path};
  }

  void connect(Graph& graph) override {
    open_columns(graph.model);
    const Shape& first = leading().items.shape;
    order = {first.items(), batch_size, graph.model.random(*entry, "order"), graph.trains(), shuffles, wraps, mirrors};
    source = &graph.sources.emplace_back(Source{entry, first.items(), batch_size});
    if (!graph.trains()) source->real_items = graph.add_value(Format::array<Index>(1));
    if (graph.trains() && !shuffles && !wraps && first.items() > batch_size && first.items() % batch_size != 0) {
      graph.model.notice_once(text(entry->place(), ": warning: without shuffling, the last ",
                                   first.items() % batch_size, " items are left over and never trained on"));
    }
    gathers.resize(out.size());
    mean_values.resize(out.size());
    for (std::size_t i = 0; i < out.size(); ++i) {
      if (out[i]) connect_output(graph, i);
    }
    store_columns(graph);
  }

  const Column& leading() const { return columns[std::find_if(out.begin(), out.end(), std::identity()) - out.begin()]; }

  void open_columns(Model& model) {
    const Options& options = model.options;
    const Names& names = entry->out;
    const auto shaped = std::find_if(names.begin(), names.end(),
                                     [&](const std::string& name) { return options.shapes.contains(name); });
    columns.resize(out.size());
    for (std::size_t i = 0; i < out.size(); ++i) {
      if (!out[i]) continue;
      if (options.inputs.contains(names[i])) {
        columns[i] = {read_tensor(options.inputs.at(names[i])), options.inputs.at(names[i])};
      } else if (shaped != names.end()) {
        columns[i] = made_up(options.shapes.at(*shaped),
                             options.shapes.contains(names[i]) ? options.shapes.at(names[i]) : Shape{});
      } else {
        columns[i] = open(model, i);
      }
      Shape& shape = columns[i].items.shape;
      if (shape.empty() || shape.count() == 0) fail(quote(columns[i].file), " holds no items: its shape is ", shape);
      shape = shape.extended_to(greater(2, shape.item_size() == 1 ? leading().items.shape.rank() : 0));
      if (shape.items() == leading().items.shape.items()) continue;
      fail(quote(columns[i].file), " has ", shape.items(), " items, but ", quote(leading().file), " has ",
           leading().items.shape.items());
    }
  }

  // Bytes, as images are stored. An output without a shape of its own is a label.
  Column made_up(const Shape& first, const Shape& own) {
    constexpr Index kBatches = 4;
    batch_size = first.items();
    mean_files.clear();
    crop.clear();
    return {{"", Element::UInt8, (own.empty() ? Shape{1} : own).with(0, kBatches * batch_size)}, "--shape", true};
  }

  void connect_output(Graph& graph, std::size_t i) {
    const Record& items = columns[i].items;
    Gather& gather = gathers[i];
    Shape shape = items.shape.with(0, batch_size);
    const Shape spatial = shape.spatial();
    const bool is_image = spatial == leading().items.shape.spatial() && (i == 0 || spatial.count() > 1);
    if (is_image && !crop.empty()) shape = {batch_size, shape.channels(), cropped(spatial)};
    gather = {items.element, items.shape.item_size(), shape.item_size()};
    gather.reshapes = is_image && !spatial.empty() &&
                      (shape.spatial() != spatial || (graph.trains() && (mirrors || crop_padding != Shape{0})));
    if (gather.reshapes) set_up_crop(gather, spatial, shape.spatial());
    if (i < scales.size()) gather.scale = scales[i];
    if (i < means.size()) gather.mean = means[i];
    if (columns[i].random) gather.scale = ComputeT{1} / 128, gather.mean = 1;
    if (i < mean_files.size() && !mean_files[i].empty()) load_mean(graph, i);
    out[i]->set(Format::dense(shape, kCompute));  // Exact, in case they are labels.
    out[i]->source = source;
    out[i]->field.resize(spatial.size());
  }

  Shape cropped(const Shape& spatial) const {
    Shape size = crop.rank() == 1 ? Shape(spatial.size(), crop[0]) : crop;
    if (size.rank() != spatial.rank() || !std::equal(size.begin(), size.end(), spatial.begin(), std::less_equal())) {
      fail("\"size_crop\" is ", crop, ", but the items of ", quote(leading().file), " have the spatial size ", spatial);
    }
    return size;
  }

  void set_up_crop(Gather& gather, const Shape& stored, const Shape& wanted) {
    const int rank = stored.rank();
    if (crop_padding.rank() != 1 && crop_padding.rank() != rank)
      fail("\"crop_padding\" is ", crop_padding, ", for ", rank, " spatial axes");
    gather.stored = Extent(stored);
    gather.cropped = Extent(wanted);
    gather.flip_axis = kAxes - rank + lesser(1, rank - 1);
    for (int axis = 0; axis < rank; ++axis) {
      order.slack[kAxes - rank + axis] = static_cast<int>(stored[axis] - wanted[axis]);
      order.border[kAxes - rank + axis] = static_cast<int>(crop_padding[axis % crop_padding.rank()]);
    }
  }

  void load_mean(Graph& graph, std::size_t i) {
    const Column mean = open_file(graph.model, mean_files[i]);
    const Index count = mean.items.shape.count();
    gathers[i].mean_is_cropped = count == gathers[i].size;
    if (count != gathers[i].size && count != gathers[i].stored_size) {
      fail("the mean ", quote(mean.file), " is ", mean.items.shape, ", but an item of ", quote(columns[i].file), " is ",
           columns[i].items.shape.from(1));
    }
    mean_values[i] = graph.lasting(Format::dense({count}, kCompute));
    mean_values[i]->initialise = [mean](const Device& device, Value& self) { upload(device, mean.items, self); };
  }

  // Data stays on the GPU, in its file's type, while all of it takes at most a quarter of the card.
  void store_columns(Graph& graph) {
    Model& model = graph.model;
    const auto key_of = [](const Column& column) { return "data/" + real_path(column.file); };
    Index bytes = 0;
    for (const auto& [key, value] : model.shared_values()) bytes += key.starts_with("data/") ? value.bytes() : 0;
    streaming = streams;
    for (std::size_t i = 0; i < out.size(); ++i) {
      if (!out[i] || columns[i].random) continue;
      streaming |= !columns[i].items.data;
      if (!model.shared_values().contains(key_of(columns[i]))) bytes += columns[i].items.bytes();
    }
    streaming |= model.device.is_gpu() && bytes > model.data_budget;
    streaming &= !leading().random;

    stores.resize(out.size());
    for (std::size_t i = 0; i < out.size(); ++i) {
      const Record& items = columns[i].items;
      if (!out[i]) continue;
      if (columns[i].random) {
        stores[i] = graph.table<std::uint8_t>(items.bytes(), [&items] { return random_bytes(items); });
        stores[i]->name = "data/random";
        if (items.shape.item_size() == 1 || i > 0)
          gathers[i].scale = 1, gathers[i].mean = 0, stores[i]->initialise = nullptr;
      } else if (streaming) {
        stores[i] = graph.lasting(Format::dense(items.shape.with(0, DataStream::kDepth * batch_size), items.element));
      } else if (model.device.is_gpu()) {
        stores[i] = model.shared(key_of(columns[i]), Format::dense(items.shape, items.element));
        stores[i]->initialise = [items](const Device& device, Value& self) {
          device.copy(self.start, items.data, items.bytes());
        };
      }
    }
    if (streaming)
      graph.feeds.push_back(std::make_unique<DataStream>(model.device, stores, batch_size,
                                                         std::bind_front(&DataLayer::stream_item, this)));
  }

  static std::vector<std::uint8_t> random_bytes(const Record& items) {
    std::vector<std::uint8_t> bytes(items.bytes());
    for (Index i = 0; i < std::ssize(bytes); ++i) bytes[i] = static_cast<std::uint8_t>(Random{}.bits(i));
    return bytes;
  }

  void stream_item(Index batch, Index slot, std::vector<char*> targets) const {
    const Index item = order.item(batch, slot);
    if (item == Pick::kZeros) return;
    for (std::size_t i = 0; i < targets.size(); ++i) {
      const Record& items = columns[i].items;
      if (targets[i] && items.data)
        std::memcpy(std::exchange(targets[i], nullptr), items.data + item * items.item_bytes(), items.item_bytes());
    }
    read(item, order.random.fork(order.trains ? batch * batch_size + slot : item), targets);
  }

  static MARVIN_HOST_DEVICE void choose(Index slot, const DataOrder& order, bool streaming, const Index* batch,
                                        Pick* picks, Index* real_items) {
    Pick pick = order.pick(*batch, slot);
    if (streaming && pick.item != Pick::kZeros) pick.item = *batch % DataStream::kDepth * order.batch_size + slot;
    picks[slot] = pick;
    if (real_items && slot == 0) *real_items = order.real_items(*batch);
  }

  void forward(Steps& steps) override {
    Value* picks = steps.scratch(Format::array<Pick>(batch_size));
    steps.each<choose>({batch_size}, order, streaming, steps.graph.clock(), picks, source->real_items);
    for (std::size_t i = 0; i < out.size(); ++i) {
      if (!out[i] || out[i]->consumers.empty()) continue;
      Gather gather = gathers[i];
      gather.will_narrow = std::any_of(out[i]->consumers.begin(), out[i]->consumers.end(),
                                       [](const Layer* layer) { return layer->narrows_input(); });
      steps.each<Gather::run>(
          {batch_size, gather.columns()}, gather, picks, stores[i], stores[i] ? nullptr : columns[i].items.data,
          mean_values[i], out[i],
          text(quote(columns[i].file),
               " gives the value {}, which is not finite or is too large for this build's precision"));
    }
  }
};

}  // namespace marvin

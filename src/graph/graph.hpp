// The layers of one phase, joined by values that are each written once.
#pragma once

#include <deque>
#include <list>

#include "model.hpp"

namespace marvin {

// Work on the host that a batch depends on, such as reading it from disk.
struct Feed {
  virtual ~Feed() = default;
  virtual void before_batch(Index /*batch*/) {}
  virtual void after_batch(Index /*batch*/) {}
};

// A data set, as the rest of the net sees it.
struct Source {
  const LayerEntry* layer;
  Index items;
  Index batch_size;
  Value* real_items = nullptr;  // In testing, an Index: the items of this batch that are not padding.

  MARVIN_HOST_DEVICE Index batches() const { return divide_up(items, batch_size); }
  MARVIN_HOST_DEVICE Index items_in(Index batch) const {
    return lesser(batch_size, items - batch % batches() * batch_size);
  }
};

// How many of a response's rows stand for real items, when it may have several rows per item or several items per row.
MARVIN_HOST_DEVICE inline Index real_rows(Index rows, Index real_items, Index batch_size) {
  return divide_up(rows * real_items, batch_size);
}

// What a loss has added up since the host last cleared it.
struct Tally {
  double loss = 0;
  double count = 0;
  double correct = 0;
  double scored = 0;
};

struct Meter {
  const LayerEntry* layer;
  double loss_weight;
  bool has_accuracy;
  Value* tally;
};

class Graph {
 public:
  using Layers = std::list<std::unique_ptr<Layer>>;

  Model& model;
  const Phase phase;       // How the layers behave.
  const Phase data_phase;  // Whose data layers run.
  Layers layers;
  std::deque<Value> values;
  std::map<std::string, Value*> responses;  // Each name's last value.
  std::map<std::string, Value*> kept;       // Dense copies that outlast a batch.
  std::map<std::string, Value*> served;     // The data outputs that the goal names.
  std::deque<Source> sources;
  std::vector<Meter> meters;
  std::vector<std::unique_ptr<Feed>> feeds;

  Graph(Model& owner, Phase behaviour, Phase data) : model(owner), phase(behaviour), data_phase(data) {}
  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;
  ~Graph() { feeds.clear(); }  // Their threads use the layers.

  bool trains() const { return phase == Training; }
  Value* clock() { return model.clock(phase); }

  Value* add_value(const Format& format, std::string name = "") {
    return &values.emplace_back(format, std::move(name));
  }

  Value* lasting(const Format& format) {
    Value* value = add_value(format);
    value->lasting = true;
    return value;
  }

  // Another view of memory that `whole` owns.
  Value* part_of(Value* whole, const Format& format, Index byte_offset = 0) {
    Value* part = add_value(format, whole->name);
    part->base = whole;
    part->offset = byte_offset;
    part->constant = whole->constant;
    return part;
  }

  // Constant data for kernels. `make` returns a vector of `count` T, and is called only if the net is run.
  template <class T>
  Value* table(Index count, std::function<std::vector<T>()> make) {
    Value* value = lasting(Format::array<T>(count));
    value->constant = true;
    value->initialise = [make = std::move(make)](const Device& device, Value& self) {
      device.copy(self.start, make().data(), self.bytes());
    };
    return value;
  }

  template <class T>
  Value* table(const std::vector<T>& content) {
    return table<T>(std::ssize(content), [content] { return content; });
  }

  // Each use is a value of its own, with a gradient of its own. The update adds those up in ComputeT.
  Value* parameter(const Layer& layer, const ParameterSpec& spec) {
    Parameter& parameter = model.declare(*layer.entry, spec);
    Value* use = part_of(&parameter.used(), parameter.format);
    use->parameter = &parameter;
    use->needs_gradient = trains() && layer.entry->train_me;
    use->constant = !trains();
    parameter.trained |= use->needs_gradient;
    return use;
  }

  // Connects a layer whose inputs are set, and puts it before `position`. Null in `wanted` leaves that output out.
  Layer* insert(Layers::iterator position, std::unique_ptr<Layer> layer,
                const std::vector<const std::string*>& wanted) {
    const auto outer = std::exchange(insertion_, position);
    for (std::size_t i = 0; i < layer->in.size(); ++i) layer->in[i] = in_layout(layer->in[i], layer->wants(i), *layer);
    for (const std::string* name : wanted) layer->out.push_back(name ? output_of(*layer, *name) : nullptr);
    layer->connect(*this);
    for (Value* output : layer->out) {
      if (!output) continue;
      output->shape.check_limits();
      if (output->shape.count() == 0) fail("its output ", quote(output->name), " would be empty: ", output->shape);
    }
    insertion_ = outer;
    return layers.insert(position, std::move(layer))->get();
  }

  // Adds a helper for `owner`, such as a conversion, ahead of the layer that is being connected or rewritten.
  template <class Helper>
  Value* derive(const Layer& owner, std::vector<Value*> inputs, Helper helper, std::size_t outputs = 1) {
    auto layer = std::make_unique<Helper>(std::move(helper));
    layer->entry = owner.entry;
    layer->in = std::move(inputs);
    const std::string name = layer->in.front()->name;
    return insert(insertion_, std::move(layer), std::vector(outputs, &name))->out.front();
  }

  // Calls `rewrite` on every layer of type L, in order.
  template <class L, class Rewrite>
  void rewrite_each(const Rewrite& rewrite) {
    for (insertion_ = layers.begin(); insertion_ != layers.end(); ++insertion_) {
      if (auto* layer = dynamic_cast<L*>(insertion_->get())) rewrite(*layer);
    }
    tidy();
  }

  // Moves an earlier layer to just ahead of the one that is being rewritten.
  void move_here(const Layer& layer) {
    auto position = insertion_;
    while (position->get() != &layer) --position;
    layers.splice(insertion_, layers, position);
  }

  Value* in_layout(Value* value, Layout layout, const Layer& user);  // In convert.hpp.

  // Drops layers whose outputs nothing reads, and works out again who reads what and which values need gradients.
  void tidy() {
    for (Value& value : values) value.consumers.clear();
    for (auto layer = layers.end(); layer != layers.begin();) {
      const std::vector<Value*>& out = (*--layer)->out;
      const auto is_read = [&](Value* value) {
        return value && value->producer == layer->get() && !value->consumers.empty();
      };
      if (!out.empty() && std::none_of(out.begin(), out.end(), is_read)) {
        dropped_.splice(dropped_.end(), layers, layer++);
        continue;
      }
      for (Value* input : (*layer)->in) {
        if (input) input->consumers.push_back(layer->get());  // The first in the file comes last.
      }
    }
    for (const auto& layer : layers) pass_flags_on(*layer);
  }

 private:
  Value* output_of(Layer& layer, const std::string& name) {
    Value* output = add_value({}, name);
    output->producer = &layer;
    if (layer.in.empty()) return output;
    output->set(*layer.in.front());
    output->field = layer.in.front()->field;
    for (const Value* input : layer.in) {
      if (input && !output->source) output->source = input->source;
    }
    return output;
  }

  static void pass_flags_on(const Layer& layer) {
    bool needs_gradient = false;
    bool constant = layer.rearranges_weights();
    for (const Value* input : layer.in) {
      needs_gradient |= input && input->needs_gradient;
      constant &= !input || input->constant;
    }
    for (Value* output : layer.out) {
      if (output) output->needs_gradient = needs_gradient, output->constant = constant;
    }
  }

  Layers dropped_;  // Values still point to them.
  Layers::iterator insertion_ = layers.end();
  std::map<const Value*, Value*> converted_;
};

// The layer that alone reads `value`, if there is one and it is an L.
template <class L>
L* sole_consumer(const Value* value) {
  return value->consumers.size() == 1 ? dynamic_cast<L*>(value->consumers.front()) : nullptr;
}

template <class L>
L* producer_of(const Value* value) {
  return value ? dynamic_cast<L*>(value->producer) : nullptr;
}

}  // namespace marvin

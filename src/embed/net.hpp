// Net: running a net from a host program.
#pragma once

#include "../layers/fixed_data.hpp"
#include "../run/top_activations.hpp"
#include "net_program.hpp"
#include "response.hpp"

namespace marvin {

class Net {
 public:
  // Serves as a Response*. A response costs memory and fusion, so it is asked for only when this is used.
  struct ListedResponse {
    Net* net;
    std::string name;

    operator Response*() const { return net->getResponse(name); }
    Response* operator->() const { return *this; }
  };

  // Those of the phase, in the file's order, after Malloc().
  std::vector<const LayerEntry*> layers;
  std::vector<ListedResponse> responses;

  // Reads the file, and does not touch CUDA.
  explicit Net(const std::string& net_file, Options options = {})
      : model_(net_file, std::move(options)), settings_(model_.file.block<RunSettings>("test")) {}

  // Starts the device, checks the shapes and makes room for the parameters. Returns their bytes.
  std::size_t Malloc(Phase phase = Testing) {
    if (allocated_) fail("Malloc was already called for ", quote(model_.file.path()));
    if (phase == TrainingTesting) fail("Malloc takes Training or Testing");
    model_.start(settings_);
    GraphBuilder(model_, {.phase = phase, .losses = false, .every_layer = true}).build();
    const Index bytes = model_.allocate_parameters();
    phase_ = phase;
    allocated_ = true;
    list_layers();
    for (const auto& [name, shape] : model_.options.shapes) getResponse(name);
    // A batch that feeds on the one before cannot be run again, so nothing can be left until it is asked for.
    const auto feeds_back = [](const LayerEntry* layer) { return !layer->instantiate()->feedback().empty(); };
    if (std::any_of(layers.begin(), layers.end(), feeds_back)) {
      for (const ListedResponse& response : responses) getResponse(response.name);
    }
    return bytes;
  }

  void randInit() {
    begin("randInit");
    fill_weights(model_);
    for (auto& [key, parameter] : model_.parameters) parameter.loaded = !parameter.statistic;
    program_.reset();
  }

  void loadWeights(const std::string& file, bool /*diff*/ = false) {
    begin("loadWeights");
    model_.partial = false;  // Malloc declared every parameter.
    load_weights(model_, file);
    weight_files_.push_back(file);
    program_.reset();  // What can be folded depends on which statistics there are.
  }

  // The first call for a name plans the net anew and, after forward(), runs the last batch again.
  Response* getResponse(const std::string& name) {
    if (const auto known = asked_.find(name); known != asked_.end()) return &known->second;
    begin("getResponse");
    Response* response = &asked_.try_emplace(name, open(name)).first->second;
    const Index batches = model_.batches(phase_);
    try {
      program_.reset();
      if (has_run_) model_.set_batches(phase_, batches - 1), forward();
    } catch (...) {
      asked_.erase(name);
      model_.set_batches(phase_, batches);
      throw;
    }
    return response;
  }

  // Sends one batch to the default stream, and does not wait for it.
  void forward() {
    begin("forward");
    program_.run(model_, [this] { return whole_goal(); });
    has_run_ = true;
  }

  // As `marvin test`. Returns the accuracy of each loss.
  std::vector<ComputeT> test(const Names& names = {}, const Names& files = {}, int batches_per_file = 0) {
    begin("test");
    if (batches_per_file < 0) fail("test cannot save every ", batches_per_file, " batches");
    has_run_ = false;
    Tester tester(model_, settings_, {names, files, batches_per_file, weight_files_});
    std::vector<ComputeT> accuracies;
    for (const Reading& reading : tester.run()) accuracies.push_back(static_cast<ComputeT>(reading.accuracy()));
    return accuracies;
  }

  // As `marvin activate`.
  void getTopActivations(const std::string& data, const Names& names, const std::vector<std::vector<int>>& channels,
                         const std::string& prefix, int top, int most_batches) {
    begin("getTopActivations");
    if (names.size() != channels.size() || top < 1 || most_batches < 1)
      fail("getTopActivations needs a list of channels for each response, and at least one patch and one batch");
    ActivationRequest request{{}, data, names, {}, prefix, top, most_batches};
    for (const std::vector<int>& list : channels) request.channels.emplace_back(list.begin(), list.end());
    has_run_ = false;
    save_top_activations(model_, has_data(model_.file, Training) ? Training : Testing, request);
  }

  const Device& device() const { return model_.device; }

 private:
  void begin(const char* call) const {
    if (!allocated_) fail("call Malloc before ", call);
    model_.device.select();
  }

  void list_layers() {
    std::set<std::string> seen;
    for (const LayerEntry& layer : model_.file.layers()) {
      if (!layer.runs_in(phase_)) continue;
      layers.push_back(&layer);
      for (const std::string& name : layer.out) {
        if (seen.insert(name).second) responses.push_back({this, name});
      }
    }
  }

  Goal empty_goal() const { return {.phase = phase_, .losses = false}; }

  // A data layer's output goes by its name even where a later layer works on it in place.
  Response open(const std::string& name) {
    Goal goal = empty_goal();
    const auto serves = [&](const LayerEntry* layer) { return layer->is_data() && contains(layer->out, name); };
    const bool is_input = std::any_of(layers.begin(), layers.end(), serves);
    (is_input ? goal.served : goal.kept) = {name};
    const std::unique_ptr<Graph> graph = GraphBuilder(model_, goal).build();
    Value* value = is_input ? graph->served.at(name) : graph->kept.at(name);
    const bool is_given = model_.options.shapes.contains(name);
    if (is_input && !is_given && !value->base) return {model_, name, Handover::allocate(model_, *value), true};
    if (is_given) value = model_.shared("given/" + name, Format::dense(value->shape));
    value->root().allocate(model_.device);
    return {model_, name, {&value->root()}, is_input};
  }

  // Only the layers that the responses asked for need.
  Goal whole_goal() {
    Goal goal = empty_goal();
    for (const auto& [name, response] : asked_) (response.is_input_ ? goal.served : goal.kept).push_back(name);
    // A layer with state must see every batch, or it would be behind when it is asked for.
    const auto is_state = [](const auto& entry) { return entry.first.starts_with("state/"); };
    if (goal.kept.empty() || std::any_of(model_.shared_values().begin(), model_.shared_values().end(), is_state)) {
      for (const std::string& end : GraphBuilder(model_, goal).ends()) goal.kept.push_back(end);
    }
    const std::unique_ptr<Graph> needed = GraphBuilder(model_, goal).build();
    for (const Value& value : needed->values) {
      const Parameter* parameter = value.parameter;
      if (parameter && !parameter->loaded && !parameter->statistic)
        fail("neither loadWeights nor randInit has supplied ", quote(parameter->name), ' ', parameter->file_shape);
    }
    goal.finish = [this](Graph& graph) {
      for (const auto& [name, batch] : graph.served) attach(graph, *batch, asked_.at(name).buffers_);
    };
    return goal;
  }

  // Joins the output of a data layer to the program's buffer.
  static void attach(Graph& graph, Value& batch, const Handover::Buffers& buffers) {
    Layer& data = *batch.producer;
    if (buffers.written) {
      auto handover = std::make_unique<Handover>(buffers);
      handover->entry = data.entry;
      handover->in = {&batch};
      const auto is_data = [&](const auto& layer) { return layer.get() == &data; };
      graph.insert(std::next(std::find_if(graph.layers.begin(), graph.layers.end(), is_data)), std::move(handover), {});
      return;
    }
    batch.element = kStorage;
    batch.base = buffers.open;
    batch.lasting = false;
    std::replace(data.out.begin(), data.out.end(), &batch, static_cast<Value*>(nullptr));
  }

  Model model_;
  RunSettings settings_;
  Phase phase_ = Testing;
  bool allocated_ = false;
  Names weight_files_;
  std::map<std::string, Response> asked_;
  bool has_run_ = false;
  NetProgram program_;
};

}  // namespace marvin

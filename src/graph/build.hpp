// From a net file to the graph of one phase, with only the layers and data that are needed.
#pragma once

#include <set>
#include <span>

#include "../steps/convert.hpp"

namespace marvin {

struct Goal {
  Phase phase = Testing;
  Phase data_phase = phase;
  Names kept{};
  Names served{};  // Outputs of data layers that a host program uses, whether or not a layer does.
  bool losses = true;
  bool every_layer = false;              // Declares all parameters and responses, needed or not.
  bool for_files = false;                // Kept responses stay exact, and must be finite. Otherwise they are StorageT.
  std::function<void(Graph&)> finish{};  // Has the last word on the graph.
};

class GraphBuilder {
 public:
  GraphBuilder(Model& model, Goal goal) : model_(model), goal_(std::move(goal)) {
    for (const LayerEntry& entry : model.file.layers()) {
      if (entry.runs_in(entry.is_data() ? goal_.data_phase : goal_.phase)) share_out(entry);
    }
    check_names();
    drop_losses_without_labels();
  }

  // The responses that no layer reads, unless they come straight from data.
  Names ends() const {
    std::set<std::string> read;
    Names found;
    for (auto use = uses_.rbegin(); use != uses_.rend(); ++use) {
      if (use->out.empty() && !goal_.losses) continue;
      for (const std::string& name : use->out) {
        if (read.insert(name).second && !use->entry->is_data()) found.push_back(name);
      }
      read.insert(use->in.begin(), use->in.end());
    }
    return found;
  }

  std::string last_response() const {
    const auto last = std::find_if(uses_.rbegin(), uses_.rend(), [](const Use& use) { return !use.out.empty(); });
    if (last == uses_.rend()) fail(printable(model_.file.path()), " has no layers in this phase");
    return last->out.back();
  }

  bool has_losses() const {
    return std::any_of(uses_.begin(), uses_.end(),
                       [&](const Use& use) { return use.out.empty() && !skipped_.contains(use.entry); });
  }

  std::unique_ptr<Graph> build() {
    mark_needed();
    auto graph = std::make_unique<Graph>(model_, goal_.phase, goal_.data_phase);
    for (const Use& use : uses_) {
      if (use.needed) at_place(use.entry->place(), [&] { connect(*graph, use); });
      model_.partial |= !use.needed && !use.out.empty() && !use.entry->is_data();
    }
    for (const std::string& name : goal_.kept) keep(*graph, name);
    if (goal_.finish) goal_.finish(*graph);
    return graph;
  }

 private:
  // One output of a layer with its share of the inputs, or the whole layer.
  struct Use {
    const LayerEntry* entry;
    Names in;
    Names out;
    int share = 0;
    bool needed = false;
    Names unread{};
  };

  void share_out(const LayerEntry& entry) {
    if (entry.type->outputs != LayerType::Outputs::Each) return uses_.push_back({&entry, entry.in, entry.out});
    const Index inputs = std::ssize(entry.in) / std::ssize(entry.out);
    for (int share = 0; share < std::ssize(entry.out); ++share) {
      const auto first = entry.in.begin() + share * inputs;
      uses_.push_back({&entry, {first, first + inputs}, {entry.out[share]}, share});
    }
  }

  void check_names() const {
    const char* phase = goal_.data_phase == Training ? "Training" : "Testing";
    Names all;
    Names from_data;
    for (const Use& use : uses_) {
      all.insert(all.end(), use.out.begin(), use.out.end());
      if (use.entry->is_data()) from_data.insert(from_data.end(), use.out.begin(), use.out.end());
    }
    const auto require = [&](const std::string& name, const Names& known, const char* kind) {
      if (contains(known, name)) return;
      fail(printable(model_.file.path()), " has no ", kind, quote(name), " in the ", phase, " phase",
           nearest_hint(name, known));
    };
    for (const std::string& name : goal_.kept) require(name, all, "response ");
    for (const auto& [name, file] : model_.options.inputs) require(name, from_data, "data response ");
    for (const auto& [name, shape] : model_.options.shapes) require(name, from_data, "data response ");
  }

  // The labels that a net file names do not describe other items given as inputs.
  void drop_losses_without_labels() {
    const auto is_input = [&](const std::string& name) { return model_.options.inputs.contains(name); };
    std::set<std::string> stale;
    const auto is_stale = [&](const std::string& name) { return stale.contains(name); };
    for (const Use& use : uses_) {
      const bool replaced = use.entry->is_data() && std::any_of(use.out.begin(), use.out.end(), is_input);
      const bool tainted = std::any_of(use.in.begin(), use.in.end(), is_stale);
      for (const std::string& name : use.out) {
        stale.erase(name);
        if (tainted || (replaced && !is_input(name))) stale.insert(name);
      }
      if (!tainted || !use.out.empty() || !goal_.losses) continue;
      if (goal_.phase == Training) fail(use.entry->place(), " reads data that --input does not replace");
      model_.notice_once(text("Skipping ", use.entry->owner(), ": it reads data that --input does not replace."));
      skipped_.insert(use.entry);
    }
  }

  bool is_served(const Use& use, const std::string& name) const {
    return use.entry->is_data() && contains(goal_.served, name);
  }

  void mark_needed() {
    for (const Use& use : uses_) {
      if (!use.entry->is_data()) continue;
      for (const std::string& name : use.entry->instantiate()->feedback()) goal_.kept.push_back(name);
    }
    check_names();
    std::set<std::string> wanted(goal_.kept.begin(), goal_.kept.end());
    for (auto use = uses_.rbegin(); use != uses_.rend(); ++use) {
      for (const std::string& name : use->out) {
        if (wanted.erase(name) == 0 && !is_served(*use, name)) use->unread.push_back(name);
      }
      use->needed = use->out.empty()
                        ? goal_.losses && !skipped_.contains(use->entry)
                        : use->unread.size() < use->out.size() || (goal_.every_layer && !use->entry->is_data());
      if (use->needed) wanted.insert(use->in.begin(), use->in.end());
    }
  }

  void connect(Graph& graph, const Use& use) const {
    std::unique_ptr<Layer> layer = use.entry->instantiate();
    layer->share = use.share;
    for (const std::string& name : use.in) {
      const auto input = graph.responses.find(name);
      if (input == graph.responses.end()) refuse_input(use, name);
      layer->in.push_back(input->second);
    }
    std::vector<const std::string*> outputs;
    for (const std::string& name : use.out) {
      outputs.push_back(use.entry->is_data() && contains(use.unread, name) ? nullptr : &name);
    }
    for (Value* output : graph.insert(graph.layers.end(), std::move(layer), outputs)->out) {
      if (output) graph.responses[output->name] = output;
      if (output && is_served(use, output->name)) graph.served[output->name] = output;
    }
  }

  [[noreturn]] void refuse_input(const Use& use, const std::string& name) const {
    Names known;
    for (const Use& earlier : std::span(uses_.data(), &use))
      known.insert(known.end(), earlier.out.begin(), earlier.out.end());
    fail("no earlier layer of the ", goal_.data_phase == Training ? "Training" : "Testing",
         " phase produces its input ", quote(name), nearest_hint(name, known));
  }

  void keep(Graph& graph, const std::string& name) const {
    if (graph.kept.contains(name)) return;
    Value* value = graph.responses.at(name);
    const Element in_files = value->element == Element::BFloat16 ? kCompute : value->element;
    const Format format = Format::dense(value->shape, goal_.for_files ? in_files : kStorage);
    Value* copy = model_.shared(text("kept/", +goal_.phase, about(format.element).name, format.shape, name), format);
    auto layer = std::make_unique<Keep>(graph.kept[name] = copy, goal_.for_files);
    layer->entry = value->producer->entry;
    layer->in = {value};
    graph.insert(graph.layers.end(), std::move(layer), {});
  }

  Model& model_;
  Goal goal_;
  std::vector<Use> uses_;
  std::set<const LayerEntry*> skipped_;
};

}  // namespace marvin

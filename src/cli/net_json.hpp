// A phase of a net as JSON, with every default and shape filled in, so that other programs need no parser of net files.
#pragma once

#include <typeinfo>

#include "../graph/graph.hpp"
#include "layers_command.hpp"

namespace marvin::cli {

// False for the helpers that the planner adds.
inline bool is_in_net_file(const Layer& layer) {
  const std::unique_ptr<Layer> fresh = layer.entry->type->make();
  const Layer& plain = *fresh;
  return typeid(layer) == typeid(plain);
}

inline std::string layer_json(const Layer& layer, const Model& model) {
  const LayerEntry& entry = *layer.entry;
  const std::size_t shares = entry.type->outputs == LayerType::Outputs::Each ? entry.out.size() : 1;
  const std::size_t each = entry.in.size() / shares;
  Names inputs;
  for (std::size_t i = 0; i < each; ++i) inputs.push_back(json_string(entry.in[layer.share * each + i]));
  Names outputs;
  for (const Value* output : layer.out) {
    outputs.push_back(output ? text(R"({"name": )", json_string(output->name), R"(, "shape": )", output->shape, '}')
                             : "null");
  }
  Names settings;
  for (const Attributes::Entry& setting : entries_of(*entry.instantiate()))
    settings.push_back(text(json_string(setting.key), ": ", setting.default_value));
  Names parameters;
  for (auto own = model.parameters.lower_bound({entry.index, 0});
       own != model.parameters.end() && own->first.first == entry.index; ++own) {
    parameters.push_back(text(json_string(own->second.suffix), ": ", own->second.file_shape));
  }
  return text(R"({"index": )", entry.index, R"(, "type": )", json_string(entry.type_name), R"(, "name": )",
              json_string(entry.name), R"(, "train_me": )", entry.train_me ? "true" : "false", R"(, "in": [)",
              join(inputs), R"(], "out": [)", join(outputs), R"(], "settings": {)", join(settings),
              R"(}, "parameters": {)", join(parameters), "}}");
}

inline std::string layers_json(const Graph& graph) {
  Names layers;
  for (const auto& layer : graph.layers) {
    if (is_in_net_file(*layer)) layers.push_back(layer_json(*layer, graph.model));
  }
  return "[\n  " + join(layers, ",\n  ") + ']';
}

}  // namespace marvin::cli

// With --shape, the labels that were left out get the shapes that their losses need.
#pragma once

#include "../graph/build.hpp"
#include "../layers/fixed_data.hpp"

namespace marvin::cli {

// For an input of a loss after the prediction. Empty where that input is a second prediction.
inline Shape shape_for_loss(const LayerEntry& loss, std::size_t input, const Shape& prediction) {
  const Json* mode = loss.json->find("mode");
  const auto is = [&](const char* name) { return mode && same_letters(mode->content, name); };
  if (is("Contrastive")) return input == 1 ? Shape{} : Shape{prediction.items(), 1};
  const bool pointwise = is("SmoothL1") || is("EuclideanSSE") || is("SigmoidCrossEntropy");
  return pointwise || input > 1 ? prediction : prediction.with(1, 1);
}

// Follows a response back from `reader` to the data sets, through layers that keep the number of labels.
inline void shape_label(const NetFile& file, Phase phase, const LayerEntry& reader, const std::string& name,
                        const Shape& needed, Options& options) {
  const auto writes = [&](const LayerEntry& entry) { return entry.runs_in(phase) && contains(entry.out, name); };
  const auto writer = std::find_if(file.layers().rend() - reader.index, file.layers().rend(), writes);
  if (writer == file.layers().rend()) return;
  if (writer->type_name == "Reshape" || writer->type_name == "ElementWise") {
    for (const std::string& input : writer->in) shape_label(file, phase, *writer, input, needed, options);
  }
  if (!is_data_set(*writer) || options.inputs.contains(name)) return;
  Index batch_size = needed.items();
  for (const std::string& sibling : writer->out) {
    if (options.shapes.contains(sibling)) batch_size = options.shapes.at(sibling).items();
  }
  const Shape shape = batch_size == needed.items() ? needed : Shape{batch_size, divide_up(needed.count(), batch_size)};
  const bool was_left_out = options.shapes.try_emplace(name, shape).second;
  if (was_left_out || needed.channels() == 1) options.labels.push_back(name);
}

inline Options with_label_shapes(const std::string& net_file, Options options, Phase phase) {
  if (options.shapes.empty()) return options;
  Options quiet = options;
  quiet.console = std::make_shared<Console>();
  Model model(net_file, quiet);
  Goal goal{.phase = phase, .losses = false};
  std::vector<const LayerEntry*> losses;
  for (const LayerEntry& entry : model.file.layers()) {
    if (!entry.runs_in(phase) || !entry.out.empty() || entry.in.empty()) continue;
    losses.push_back(&entry);
    goal.kept.push_back(entry.in.front());
  }
  const std::unique_ptr<Graph> graph = GraphBuilder(model, goal).build();
  for (const LayerEntry* loss : losses) {
    for (std::size_t i = 1; i < loss->in.size(); ++i) {
      const Shape needed = shape_for_loss(*loss, i, graph->responses.at(loss->in.front())->shape);
      if (!needed.empty()) shape_label(model.file, phase, *loss, loss->in[i], needed, options);
    }
  }
  return options;
}

}  // namespace marvin::cli

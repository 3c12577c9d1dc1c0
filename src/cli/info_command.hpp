// marvin info: a net's shapes, parameters, FLOPs and memory, or the records of a file. Nothing is allocated or run.
#pragma once

#include "../run/program.hpp"
#include "arguments.hpp"
#include "label_shapes.hpp"
#include "net_json.hpp"

namespace marvin::cli {

// Columns from `first_number` on are aligned to the right. One huge cell does not widen every row.
inline std::string aligned(const std::vector<Names>& rows, std::size_t first_number) {
  constexpr std::size_t kWidest = 100;
  std::vector<std::size_t> widths(rows.front().size());
  for (const Names& row : rows) {
    for (std::size_t i = 0; i < row.size(); ++i) widths[i] = greater(widths[i], lesser(row[i].size(), kWidest));
  }
  std::string table;
  for (Names row : rows) {
    for (std::size_t i = 0; i < row.size(); ++i)
      row[i].insert(i < first_number ? row[i].size() : 0, widths[i] - lesser(row[i].size(), kWidest), ' ');
    table += join(row, "  ") + '\n';
  }
  return table;
}

inline std::string records_page(const std::string& path) {
  std::vector<Names> rows{{"record", "type", "shape", "numbers"}};
  Index numbers = 0;
  for (const Record& record : read_records(path)) {
    rows.push_back({record.name.empty() ? "(unnamed)" : printable(record.name), about(record.element).name,
                    text(record.shape), text(record.shape.count())});
    numbers += record.shape.count();
  }
  return text(aligned(rows, 3), "\nrecords: ", rows.size() - 1, "\nnumbers: ", numbers, '\n');
}

// Tensors start with a type's number and its size in four bytes, and no text holds a zero byte.
inline bool holds_tensors(const std::string& path) {
  if (path.ends_with(".json")) return false;  // It may be UTF-16.
  const MappedFile file(path);
  return file.bytes().substr(0, 16).find('\0') != std::string_view::npos || path.ends_with(".tensor") ||
         path.ends_with(".marvin") || path.ends_with(".npy");
}

class NetSummary {
 public:
  NetSummary(const std::string& path, Options options) : path_(path), options_(std::move(options)) {
    const NetFile file(path, options_);
    options_.console = std::make_shared<Console>();  // The file's warnings have been given.
    options_.overrides.insert(options_.overrides.begin(), "train.path=unused");
    const bool trains = has_data(file, Training);
    if (trains) add_phase(file, Training);
    if (!trains || has_data(file, Testing)) add_phase(file, Testing);
  }

  std::string page() const {
    Index parameters = 0;
    for (const auto& [layer, count] : parameters_) parameters += count;
    return text(aligned(rows_, 3), "\nparameters: ", parameters, '\n', totals_);
  }

  std::string json() const { return '{' + join(phases_, ",\n") + "}\n"; }

 private:
  // A shape for a response that only the other phase has is no mistake.
  Options options_for(const NetFile& file, Phase phase) const {
    Options options = options_;
    std::erase_if(options.shapes, [&](const auto& given) {
      std::array<bool, 2> served{};
      for (const LayerEntry& entry : file.layers()) {
        if (entry.is_data() && contains(entry.out, given.first)) served[entry.runs_in(phase)] = true;
      }
      return served[false] && !served[true];
    });
    return with_label_shapes(path_, options, phase);
  }

  void add_phase(const NetFile& file, Phase phase) {
    const char* name = phase == Training ? "training" : "testing";
    const Options options = options_for(file, phase);
    Model model(path_, options);
    const std::unique_ptr<Graph> graph = GraphBuilder(model, {.phase = phase, .every_layer = true}).build();
    const double flops = add_layers(*graph);
    phases_.push_back(text(quote(name), ": ", layers_json(*graph)));
    const auto learns = [](const auto& entry) { return entry.second.trained && !entry.second.statistic; };
    if (phase == Training &&
        (graph->meters.empty() || std::none_of(model.parameters.begin(), model.parameters.end(), learns)))
      return;
    totals_ += text(name, ": ", fixed_text(flops, 0), " FLOPs in a forward pass, ", bytes_text(memory(options, phase)),
                    " of memory without the data set and the libraries' workspace\n");
  }

  // Lists the layers that the other phase has not, and returns the FLOPs of all.
  double add_layers(const Graph& graph) {
    std::map<int, Index> counts;
    for (const auto& [key, parameter] : graph.model.parameters)
      counts[parameter.layer->index] += parameter.statistic ? 0 : parameter.file_shape.count();
    double flops = 0;
    for (const auto& owned : graph.layers) {
      const Layer& layer = *owned;
      const LayerEntry& entry = *layer.entry;
      if (!is_in_net_file(layer)) continue;
      flops += layer.flops();
      if (!listed_.emplace(entry.index, layer.share).second) continue;
      Names outputs;
      for (const Value* output : layer.out) {
        if (output) outputs.push_back(text(printable(output->name), ' ', output->shape));
      }
      const bool is_first = parameters_.emplace(entry.index, counts[entry.index]).second;
      rows_.push_back({printable(entry.name), entry.type_name, join(outputs), text(is_first ? counts[entry.index] : 0),
                       fixed_text(layer.flops(), 0)});
    }
    return flops;
  }

  Index memory(const Options& options, Phase phase) const {
    Model model(path_, options);
    Goal goal{.phase = phase};
    if (phase == Training) {
      auto settings = model.file.block<TrainSettings>("train");
      return Program(model, goal, &settings).bytes_without_data();
    }
    if (!GraphBuilder(model, goal).has_losses()) goal.kept = GraphBuilder(model, goal).ends();
    GraphBuilder(model, goal).build();
    for (auto& [key, parameter] : model.parameters) parameter.loaded = true;
    return Program(model, goal).bytes_without_data();
  }

  std::string path_;
  Options options_;
  std::vector<Names> rows_{{"layer", "type", "output", "parameters", "FLOPs"}};
  std::set<std::pair<int, int>> listed_;
  std::map<int, Index> parameters_;  // By layer.
  std::string totals_;
  Names phases_;
};

inline int info(Arguments& arguments) {
  const std::string path = arguments.operand(0);
  try {
    arguments.terminal->result(arguments.has("--json") ? NetSummary(path, arguments.options).json()
                               : holds_tensors(path)   ? records_page(path)
                                                       : NetSummary(path, arguments.options).page());
  } catch (const Error& error) {
    if (std::string_view(error.what()).find(": cannot open ") == std::string_view::npos) throw;
    fail(error.what(), ". With --shape RESPONSE=N,C,.. no data files are needed");
  }
  return 0;
}

}  // namespace marvin::cli

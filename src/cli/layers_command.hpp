// marvin layers: the reference page, or the same as JSON, from the layers' own attribute lists.
#pragma once

#include "../graph/layer.hpp"
#include "../net/settings.hpp"
#include "arguments.hpp"

namespace marvin::cli {

template <class Described>
std::vector<Attributes::Entry> entries_of(Described&& described) {
  Attributes attributes;
  described.describe(attributes);
  return attributes.entries();
}

inline std::string attribute_table(const std::vector<Attributes::Entry>& entries) {
  if (entries.empty()) return "";
  std::string table = "\n| Key | Value | Default | Meaning |\n|---|---|---|---|\n";
  for (const auto& [key, kind, default_value, rule, choices] : entries) {
    table += text("| `", key, rule.alias ? text("` or `", rule.alias) : "", "` | ",
                  choices.empty() ? kind : '`' + join(choices, "`, `") + '`', " | ",
                  rule.required ? "required" : '`' + default_value + '`', " | ", rule.doc, " |\n");
  }
  return table;
}

inline std::string reference_page() {
  std::string page = text(
      "# Layers and settings\n\n`marvin layers` prints this page from the code. [net-files.md](net-files.md) gives the "
      "syntax and the "
      "rules that all layers share.\n\n## The train block\n",
      attribute_table(entries_of(TrainSettings())), "\n## The test block\n", attribute_table(entries_of(RunSettings())),
      "\n## Every layer\n", attribute_table(entries_of(LayerEntry())));
  for (const auto& [name, type] : layer_types()) {
    const char* phase = type.phase == Training  ? " Its default phase is Training."
                        : type.phase == Testing ? " Its default phase is Testing."
                                                : "";
    page += text("\n## ", name, "\n\n", type.doc, phase, '\n', attribute_table(entries_of(*type.make())));
  }
  return page;
}

inline std::string registry_json() {
  constexpr std::array<const char*, 3> kOutputs{"each", "none", "many"};
  Names types;
  for (const auto& [name, type] : layer_types()) {
    Names attributes;
    for (auto [key, kind, default_value, rule, choices] : entries_of(*type.make())) {
      for (std::string& choice : choices) choice = json_string(choice);
      attributes.push_back(text(R"({"key": )", json_string(key), R"(, "kind": )", json_string(kind), R"(, "default": )",
                                rule.required ? "null" : default_value, R"(, "required": )",
                                rule.required ? "true" : "false", R"(, "example": )",
                                rule.required ? rule.required : "null", R"(, "choices": [)", join(choices),
                                R"(], "doc": )", json_string(rule.doc), '}'));
    }
    types.push_back(text(R"({"type": )", json_string(name), R"(, "doc": )", json_string(type.doc), R"(, "inputs": [)",
                         type.min_inputs, ", ", type.max_inputs, R"(], "outputs": ")",
                         kOutputs[static_cast<int>(type.outputs)], "\", \"attributes\": [\n  ",
                         join(attributes, ",\n  "), "]}"));
  }
  return '[' + join(types, ",\n") + "]\n";
}

inline int layers(Arguments& arguments) {
  arguments.terminal->result(arguments.has("--json") ? registry_json() : reference_page());
  return 0;
}

}  // namespace marvin::cli

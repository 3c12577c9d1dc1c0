// A net file, read and checked as far as that is possible without its data.
#pragma once

#include "../graph/layer.hpp"
#include "../io/file.hpp"
#include "settings.hpp"

namespace marvin {

class NetFile {
 public:
  static constexpr Index kMaxBytes = 64 << 20;
  static constexpr Index kMaxLayers = 100'000;

  NetFile(const std::string& path, const Options& options) : NetFile(path, MappedFile(path).bytes(), options) {}

  NetFile(std::string path, std::string_view content, const Options& options)
      : path_(std::move(path)), console_(options.console) {
    if (std::ssize(content) > kMaxBytes)
      fail(quote(path_), " is larger than a net file's limit of ", bytes_text(kMaxBytes));
    root_ = JsonParser(content, printable(path_)).parse();
    const Json* list = root_.find("layers");
    if (!list || list->kind != Json::Kind::List || list->items.empty()) {
      fail((list ? *list : root_).place(), ": a net file is an object with a list of \"layers\"");
    }
    if (std::ssize(list->items) > kMaxLayers) fail(list->place(), ": more layers than the limit of ", kMaxLayers);
    for (const char* name : {"train", "test"}) ensure_block(name);
    for (const std::string& assignment : options.overrides) override(assignment);

    Attributes top(&root_, "the net file");
    top.ignore({"train", "test", "layers", "name", "comment"});
    warn(top);
    for (const Json& json : root_.find("layers")->items) layers_.push_back(read_layer(json));
  }

  // The entries point into the parsed text.
  NetFile(const NetFile&) = delete;
  NetFile& operator=(const NetFile&) = delete;

  const std::string& path() const { return path_; }
  const std::vector<LayerEntry>& layers() const { return layers_; }
  bool has_output_path() const { return root_.find("train")->find("path") != nullptr; }

  // A block is read only by the commands that use it.
  template <class Settings>
  Settings block(const char* name) const {
    Settings settings;
    Attributes attributes(root_.find(name), text("the ", quote(name), " block"));
    settings.describe(attributes);
    warn(attributes);
    return settings;
  }

  // An input's name is relative to the working directory or, when it is not there, to the net file.
  std::string locate(const std::string& name) const {
    const std::string beside = std::filesystem::path(folder_of(path_)) / name;
    return !name.empty() && !file_exists(name) && file_exists(beside) ? beside : name;
  }

  // Every text in the layers that names an existing file, whether or not this command reads it.
  Names files_named() const {
    Names files{path_};
    const auto consider = [&](const Json& value) {
      if (value.kind == Json::Kind::String) files.push_back(locate(value.content));
    };
    for (const LayerEntry& layer : layers_) {
      for (const Json& member : layer.json->items) {
        if (!member.key.starts_with("file") && member.key != "map2char") continue;
        consider(member);
        for (const Json& item : member.items) consider(item);
      }
    }
    return files;
  }

 private:
  void warn(const Attributes& attributes) const {
    for (const std::string& line : attributes.warnings()) console_->notice(line);
  }

  void ensure_block(const char* name) {
    if (!root_.find(name))
      root_.items.push_back({Json::Kind::Object, name, "", {}, root_.source, root_.line, root_.column});
    const Json& block = *root_.find(name);
    if (block.kind != Json::Kind::Object)
      fail(block.place(), ": ", quote(name), " must be an object, not ", block.described());
  }

  // "owner.key=value", where the owner is a block or every layer of that name.
  void override(const std::string& assignment) {
    const std::string place = "--set " + printable(assignment);
    const std::size_t equals = assignment.find('=');
    const std::size_t dot = assignment.rfind('.', equals);
    if (equals == std::string::npos || dot == std::string::npos)
      fail(place, ": expected LAYER.KEY=VALUE or train.KEY=VALUE");
    const std::string owner = assignment.substr(0, dot);
    Json value = override_value(assignment.substr(equals + 1), place);
    value.key = assignment.substr(dot + 1, equals - dot - 1);

    if (owner == "train" || owner == "test") return root_.find(owner)->items.push_back(value);
    Names owners{"train", "test"};
    for (Json& layer : root_.find("layers")->items) {
      const Json* name = layer.find("name");
      if (name && owners.emplace_back(name->content) == owner) layer.items.push_back(value);
    }
    if (!contains(owners, owner)) fail(place, ": no layer is named ", quote(owner), nearest_hint(owner, owners));
  }

  // Attributes read numbers and booleans from text too, so a bare value needs no parsing.
  static Json override_value(const std::string& written, const std::string& place) {
    if (written.starts_with('[') || written.starts_with('"')) return JsonParser(written, place).parse();
    const auto source = std::make_shared<const std::string>(place);
    if (written.find(',') == std::string::npos) return {Json::Kind::String, "", written, {}, source};
    Json list{Json::Kind::List, "", "", {}, source};
    for (const std::string& piece : split(written)) list.items.push_back({Json::Kind::String, "", piece, {}, source});
    return list;
  }

  static const std::pair<const std::string, LayerType>& type_of(const Json& layer) {
    if (layer.kind != Json::Kind::Object) fail(layer.place(), ": a layer must be an object, not ", layer.described());
    const Json* type = layer.find("type");
    if (!type) fail(layer.place(), ": this layer has no \"type\"");
    Names known;
    for (const auto& entry : layer_types()) {
      if (same_letters(known.emplace_back(entry.first), type->content)) return entry;
    }
    fail(type->place(), ": unknown layer type ", type->described(), ". The known types are ", join(known));
  }

  LayerEntry read_layer(const Json& json) const {
    const auto& [type_name, type] = type_of(json);
    const Json* name = json.find("name");
    LayerEntry entry{&json, &type, type_name, name ? name->content : "", {}, {}, type.phase};
    entry.index = static_cast<int>(layers_.size());
    Attributes attributes(&json, entry.owner());
    entry.describe(attributes);
    entry.type_name = type_name;
    entry.instantiate(attributes);
    warn(attributes);
    at_place(entry.place(), [&] { check_wiring(entry); });
    return entry;
  }

  static void check_wiring(const LayerEntry& entry) {
    const LayerType& type = *entry.type;
    const bool wants_outputs = type.outputs != LayerType::Outputs::None;
    if (wants_outputs == entry.out.empty()) fail(wants_outputs ? "it needs an \"out\"" : "it takes no \"out\"");
    const Index shares = type.outputs == LayerType::Outputs::Each ? std::ssize(entry.out) : 1;
    const Index inputs = std::ssize(entry.in);
    if (inputs % shares == 0 && inputs >= type.min_inputs * shares && inputs <= type.max_inputs * shares) return;
    const std::string range = type.max_inputs == type.min_inputs   ? ""
                              : type.max_inputs == LayerType::kAny ? " or more"
                                                                   : text(" to ", type.max_inputs);
    fail("it takes ", type.min_inputs, range, " input(s)",
         type.outputs == LayerType::Outputs::Each ? " per output" : "", ", but \"in\" has ", inputs,
         " and \"out\" has ", entry.out.size());
  }

  std::string path_;
  std::shared_ptr<Console> console_;
  Json root_;
  std::vector<LayerEntry> layers_;
};

}  // namespace marvin

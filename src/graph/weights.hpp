// Filling, loading and saving the parameters of a net.
#pragma once

#include "model.hpp"

namespace marvin {

inline void fill_weights(Model& model) {
  for (const auto& [key, parameter] : model.parameters) {
    parameter.fill(model.device, model.random(*parameter.layer, parameter.suffix));
  }
  ++model.weights_version;
}

// Layers of one type and name, and LSTMs in the original's files, give their records the same names. When a file has
// one for each, the k-th belongs to the k-th layer. Otherwise the last that fits wins.
class RecordFinder {
 public:
  RecordFinder(const Model& model, const std::vector<Record>& records) {
    for (const Record& record : records) by_name_[record.name].push_back(&record);
    for (const LayerEntry& layer : model.file.layers()) {
      namesakes_[{layer.type, layer.name}].push_back(&layer);
      of_type_[layer.type].push_back(&layer);
    }
    for (const auto& [key, parameter] : model.parameters) with_suffix_[parameter.suffix].push_back(parameter.layer);
  }

  // A record of the wrong size is returned only when there is no other.
  const Record* find(const Parameter& parameter) {
    const LayerEntry* layer = parameter.layer;
    const bool bare = parameter.bare_name && by_name_[parameter.name].empty();
    const std::vector<const Record*>& records = by_name_[bare ? parameter.suffix : parameter.name];
    const Layers* owners = bare ? &of_type_[layer->type] : &namesakes_[{layer->type, layer->name}];
    if (bare && owners->size() != records.size()) owners = &with_suffix_[parameter.suffix];
    const auto fits = [&](const Record* record) { return record->shape.count() == parameter.file_shape.count(); };
    if (owners->size() == records.size()) {
      const Record* own = records[std::lower_bound(owners->begin(), owners->end(), layer) - owners->begin()];
      if (fits(own)) return own;
    }
    const auto last = std::find_if(records.rbegin(), records.rend(), fits);
    return last != records.rend() ? *last : records.empty() ? nullptr : records.back();
  }

 private:
  using Layers = std::vector<const LayerEntry*>;

  std::map<std::string, std::vector<const Record*>> by_name_;
  std::map<std::pair<const LayerType*, std::string>, Layers> namesakes_;
  std::map<const LayerType*, Layers> of_type_;
  std::map<std::string, Layers> with_suffix_;
};

inline void check_weight_range(const Parameter& parameter, const Record& record) {
  const double largest = largest_number(parameter.format.element);
  parallel_for(record.shape.count(), 1 << 18, [&](Index begin, Index end) {
    for (Index i = begin; i < end; ++i) {
      if (std::abs(record[i]) <= largest) continue;
      fail(quote(record.name), " holds ", record[i],
           is_finite(record[i]) ? ", which is too large for this build's precision" : ", which is not a finite number");
    }
  });
}

// Records are matched by name and element count, whatever their shape. A file that is refused changes nothing.
inline void load_weights(Model& model, const std::string& path) {
  const std::vector<Record> records = read_records(path);
  RecordFinder finder(model, records);
  std::vector<std::pair<Parameter*, const Record*>> matches;
  Names misfits;
  for (auto& [key, parameter] : model.parameters) {
    const Record* record = finder.find(parameter);
    if (!record) continue;
    if (record->shape.count() != parameter.file_shape.count()) {
      misfits.push_back(text(quote(record->name), " is ", record->shape, ", and the net needs ", parameter.file_shape));
      continue;
    }
    at_place(quote(path), [&, &parameter = parameter] { check_weight_range(parameter, *record); });
    matches.emplace_back(&parameter, record);
    // Axes of size 1 say nothing about the order of the numbers.
    std::array<Shape, 2> shapes{record->shape, parameter.file_shape};
    for (Shape& shape : shapes) std::erase(shape, 1);
    if (shapes[0] == shapes[1]) continue;
    model.notice_once(text(quote(path), ": warning: ", quote(record->name), " is ", record->shape,
                           "; loaded in order as ", parameter.file_shape));
  }
  if (matches.empty() && !model.parameters.empty() && !model.partial) {
    fail(quote(path), ": none of its ", records.size(), " tensors matches the net. ",
         misfits.empty() ? text("It starts with ", quote(records.front().name), ", and the net with ",
                                quote(model.parameters.begin()->second.name))
                         : misfits.front());
  }
  for (const std::string& misfit : misfits) model.notice_once(text(quote(path), ": warning: ", misfit, "; skipped"));
  for (const auto& [parameter, record] : matches) parameter->load(model.device, *record);
  ++model.weights_version;
}

// The parameters that no file has supplied, for a message. Empty if there are none.
inline std::string missing_weights(const Model& model) {
  constexpr std::size_t kShown = 8;
  Names missing;
  for (const auto& [key, parameter] : model.parameters) {
    if (!parameter.loaded && !parameter.statistic)
      missing.push_back(text(quote(parameter.name), ' ', parameter.file_shape));
  }
  const std::string more = missing.size() > kShown ? text(" and ", missing.size() - kShown, " more") : "";
  missing.resize(lesser(missing.size(), kShown));
  return join(missing) + more;
}

inline std::vector<Record> weight_records(const Model& model) {
  std::set<const LayerEntry*> with_bare_names;
  for (const auto& [key, parameter] : model.parameters) {
    if (parameter.bare_name) with_bare_names.insert(parameter.layer);
  }
  std::vector<Record> records;
  for (const auto& [key, parameter] : model.parameters) {
    const bool never_measured = parameter.statistic && !parameter.loaded && model.batches(Training) == 0;
    if (!parameter.is_meaningful() || never_measured) continue;
    Record& record = records.emplace_back(download(model.device, parameter.master));
    record.name = parameter.bare_name && with_bare_names.size() == 1 ? parameter.suffix : parameter.name;
    record.shape = parameter.file_shape;
    at_place("training diverged", [&, &parameter = parameter] { check_weight_range(parameter, record); });
  }
  return records;
}

}  // namespace marvin

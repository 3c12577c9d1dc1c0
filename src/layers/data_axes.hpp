// Which axis of a file holds the channels. People save grey images without one, and colour images with it last.
#pragma once

#include <span>

#include "data_column.hpp"

namespace marvin {

// The first crop or window that a data layer's output meets with its axes as they are, or null.
inline const Json* first_window(const Graph& graph, const LayerEntry& source, std::string response) {
  if (const Json* crop = source.json->find("size_crop"); crop && crop->items.size() > 1) return crop;
  for (const LayerEntry& entry : std::span(graph.model.file.layers()).subspan(source.index + 1)) {
    if (!entry.runs_in(graph.phase) || !contains(entry.in, response)) continue;
    if (const Json* window = entry.json->find("window")) return window;
    const auto has = [&](const char* key) { return entry.json->find(key) != nullptr; };
    if (entry.out.empty() || has("shape") || has("order") || has("num_output")) break;
    response = entry.out.front();
  }
  return nullptr;
}

// A .tensor file is channels-first by definition.
inline bool axes_are_in_doubt(const Column& column) { return column.file.ends_with(".npy"); }

inline void refuse_channels_last(const Column& column, const Json& window) {
  constexpr Index kMostColours = 4;
  const Shape& shape = column.items.shape;
  const Json& along_last_axis = window.items.empty() ? window : window.items.back();
  if (!axes_are_in_doubt(column) || shape.rank() < 4 || shape.back() > kMostColours) return;
  if (lesser(shape[1], shape[2]) <= kMostColours || parse_number(along_last_axis.content) == 1) return;
  fail(quote(column.file), " is ", shape, ", which looks channels-last. The axes must be [items, channels, spatial...]",
       ": save np.moveaxis(array, -1, 1). If it does have ", shape[1], " channels, give it as a .tensor file");
}

// Makes [N, H, W] into [N, 1, H, W] where the net slides a window over both axes.
inline void find_channels(Graph& graph, const LayerEntry& source, const std::string& response, Column& column) {
  Shape& shape = column.items.shape;
  if (!column.is_real() || shape.rank() < 3 || shape.channels() == 1) return;
  const Json* window = first_window(graph, source, response);
  if (!window) return;
  refuse_channels_last(column, *window);
  bool is_grey = std::ssize(window->items) == shape.rank() - 1;
  if (axes_are_in_doubt(column) && window->kind != Json::Kind::List && shape.rank() == 3) {
    is_grey = shape[1] == shape[2];
    graph.model.notice_once(text(window->place(), ": ", quote(column.file), " is ", shape, ", taken as ",
                                 is_grey ? "grey images" : text("sequences of ", shape[1], " channels"),
                                 ". A window of ", is_grey ? "[K] means sequences" : "[K, K] means grey images"));
  }
  if (is_grey) shape.insert(shape.begin() + 1, 1);
}

// A label map of [N, H, W] or [N, H, W, 1] must be cropped and flipped with its images.
inline void match_label_map(Shape& shape, const Shape& images) {
  const Shape size = images.spatial();
  if (size.rank() < 2 || contains(size, 1)) return;
  if (shape.from(1).extended_to(kMaxRank) == size.extended_to(kMaxRank)) shape = {shape.items(), 1, size};
}

}  // namespace marvin

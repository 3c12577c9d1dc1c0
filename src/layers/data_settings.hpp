// The keys that say how a data layer turns stored items into a batch.
#pragma once

#include "data_column.hpp"
#include "data_gather.hpp"

namespace marvin {

struct DataSettings {
  Names mean_files;
  std::vector<ComputeT> scales;
  std::vector<ComputeT> means;
  Shape crop;
  Shape crop_padding{0};
  bool mirrors = false;

  void describe(Attributes& attributes) {
    attributes.add("file_mean", mean_files,
                   {.doc = "Per output, a file with one item, of the full or the cropped size, to subtract."});
    attributes.add("scale", scales, {.doc = "Per output, a factor that follows."});
    attributes.add("mean", means, {.doc = "Per output, a number to subtract last."});
    attributes.add("size_crop", crop,
                   {.doc = "Crops the outputs that have the first one's spatial size: at random in training, "
                           "centrally in testing.",
                    .min = 1,
                    .max = WindowSettings::kLargest});
    attributes.add("crop_padding", crop_padding,
                   {.doc = "Zeros around each item that a random crop may reach into.",
                    .min = 0,
                    .max = WindowSettings::kLargest});
    attributes.add("mirror", mirrors, {.doc = "In training, flips half of those items along the second spatial axis."});
  }

  // Made-up items already have the size that the net sees.
  Shape cropped(const Column& column) const {
    Shape spatial = column.items.shape.spatial();
    if (crop.empty() || !column.is_real()) return spatial;
    Shape size = crop.rank() == 1 ? Shape(spatial.size(), crop[0]) : crop;
    if (size.rank() != spatial.rank() || !std::equal(size.begin(), size.end(), spatial.begin(), std::less_equal())) {
      fail("\"size_crop\" is ", crop, ", but the items of ", quote(column.file), " have the spatial size ", spatial);
    }
    return size;
  }

  void set_up_crop(Gather& gather, DataOrder& order, const Shape& stored, const Shape& wanted) const {
    gather.reshapes = !stored.empty() && (wanted != stored || (order.trains && (mirrors || crop_padding != Shape{0})));
    if (!gather.reshapes) return;
    const int rank = stored.rank();
    if (crop_padding.rank() != 1 && crop_padding.rank() != rank)
      fail("\"crop_padding\" is ", crop_padding, ", for ", rank, " spatial axes");
    gather.stored = Extent(stored);
    gather.cropped = Extent(wanted);
    gather.flip_axis = kAxes - rank + lesser(1, rank - 1);
    for (int axis = 0; axis < rank; ++axis) {
      order.slack[kAxes - rank + axis] = static_cast<int>(stored[axis] - wanted[axis]);
      order.border[kAxes - rank + axis] = static_cast<int>(crop_padding[axis % crop_padding.rank()]);
    }
  }

  // Returns the item to subtract from this output, or null.
  Value* set_up_values(Graph& graph, Gather& gather, const Column& column, std::size_t output) const {
    if (column.content == Column::Content::Noise) gather.scale = ComputeT{1} / 128, gather.mean = 1;
    if (!column.is_real()) return nullptr;
    if (output < scales.size()) gather.scale = scales[output];
    if (output < means.size()) gather.mean = means[output];
    const bool in_file = output < mean_files.size() && !mean_files[output].empty();
    Column mean = in_file ? Column::at(graph.model.file.locate(mean_files[output])) : Column{column.mean};
    if (!mean.items.data) return nullptr;
    const Index count = mean.items.shape.count();
    gather.mean_is_cropped = count == gather.size;
    if (count != gather.size && count != gather.stored_size) {
      fail("the mean ", quote(mean.file), " is ", mean.items.shape, ", but an item of ", quote(column.file), " is ",
           column.items.shape.from(1));
    }
    mean.items.shape = {count};
    Value* value = graph.add_value({});
    fill_from(mean.items, *value);
    return value;
  }
};

}  // namespace marvin

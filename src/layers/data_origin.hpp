// Tracing labels and boxes back to their file, so that a complaint about them can name it.
#pragma once

#include "data.hpp"

namespace marvin {

class Origin {
 public:
  explicit Origin(const Value* value) : value_(value), layer_(producer_of<DataLayer>(value)) {
    if (layer_ && !layer_->source) layer_ = nullptr;
    if (layer_) output_ = std::find(layer_->out.begin(), layer_->out.end(), value) - layer_->out.begin();
  }

  std::string name() const { return quote(value_->name) + (layer_ ? " (from " + quote(column().file) + ')' : ""); }

  // Calls visit(item, number) on the whole file, as it will be served, if it has just one number an item.
  template <class Visit>
  void for_each_label(const Visit& visit) const {
    if (!layer_ || !column().items.data || column().items.shape.item_size() != 1 || layer_->mean_values[output_])
      return;
    const Record& items = column().items;
    const Gather& gather = layer_->gathers[output_];
    for (Index i = 0; i < items.shape.items(); ++i)
      visit(i, static_cast<ComputeT>(items[i]) * gather.scale - gather.mean);
  }

 private:
  const Column& column() const { return layer_->columns[output_]; }

  const Value* value_;
  const DataLayer* layer_;
  std::size_t output_ = 0;
};

}  // namespace marvin

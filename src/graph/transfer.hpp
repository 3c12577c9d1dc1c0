// Moving whole tensors between files' dense records and the device's layouts.
#pragma once

#include "../io/record.hpp"
#include "value.hpp"

namespace marvin {

// Turns the position of a number in a dense tensor into its offset in a value.
struct DenseOrder {
  Divisor channels;
  Strides strides;

  explicit DenseOrder(const Format& format) : channels(format.shape.channels()), strides(format.strides()) {}
  static Grid grid(const Shape& shape) { return {shape.items() * shape.channels(), shape.positions()}; }

  MARVIN_HOST_DEVICE Index operator()(Cell cell) const {
    const auto [item, channel] = channels.divide(cell.row);
    return strides(item, channel, cell.column);
  }
};

struct UploadKernel {
  Element element;
  const void* record;
  DenseOrder order;
  Out target;

  MARVIN_HOST_DEVICE void operator()(Cell cell) const {
    target.put(order(cell), load_as<ComputeT>(element, record, cell));
  }
};

struct DownloadKernel {
  In source;
  DenseOrder order;
  ComputeT* record;

  MARVIN_HOST_DEVICE void operator()(Cell cell) const { record[cell] = source[order(cell)]; }
};

// The record has as many elements as the value, of any type and shape.
inline void upload(const Device& device, const Record& record, const Value& value) {
  Memory staged;
  if (device.is_gpu()) {
    staged = device.allocate(record.bytes());
    device.copy_later(staged.get(), record.data, record.bytes());
  }
  const void* source = staged ? staged.get() : record.data;
  launch_each({&device}, DenseOrder::grid(value.shape),
              UploadKernel{record.element, source, DenseOrder(value), value.out()});
  device.wait();
}

// Gives ComputeT numbers.
inline Record download(const Device& device, const Value& value) {
  Record record{value.name, kCompute, value.shape};
  const Memory staged = device.allocate(record.bytes());
  launch_each({&device}, DenseOrder::grid(value.shape),
              DownloadKernel{value.in(), DenseOrder(value), reinterpret_cast<ComputeT*>(staged.get())});
  device.copy(record.allocate(), staged.get(), record.bytes());
  return record;
}

}  // namespace marvin

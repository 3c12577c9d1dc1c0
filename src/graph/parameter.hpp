// A tensor that a weight file holds, and the fillers that start it.
#pragma once

#include "../base/random.hpp"
#include "../net/settings.hpp"
#include "layer.hpp"
#include "transfer.hpp"

namespace marvin {

struct ParameterSpec {
  std::string suffix;  // The record is named "<layer>.<suffix>".
  Format format;       // As the layer's kernels read it: StorageT, or ComputeT.
  ParameterSettings settings{};
  Shape file_shape{};      // Where it is not the format's.
  bool statistic = false;  // A running average. Its "gradient" is the batch's value. Files may lack it.
  bool bare_name = false;  // The original names the record by the suffix alone.
};

struct FillKernel {
  using Filler = ParameterSettings::Filler;

  ParameterSettings settings;
  double fan_in;
  Random random;
  DenseOrder order;
  Out target;

  MARVIN_HOST_DEVICE double draw(Index i) const {
    switch (settings.filler) {
      case Filler::Xavier: return std::sqrt(3 / fan_in) * (2 * random.uniform(i) - 1);
      case Filler::Uniform: return settings.filler_param * (2 * random.uniform(i) - 1);
      case Filler::Gaussian: return settings.filler_param * random.normal(i);
      case Filler::Kaiming: return std::sqrt(2 / fan_in) * random.normal(i);
      default: return settings.filler_param;
    }
  }

  MARVIN_HOST_DEVICE void operator()(Cell cell) const { target.put(order(cell), static_cast<ComputeT>(draw(cell))); }
};

struct NarrowKernel {
  const ComputeT* master;
  StorageT* copy;

  MARVIN_HOST_DEVICE void operator()(Index pack) const { store_pack(copy, pack, load_pack(master, pack)); }
};

struct Parameter : ParameterSpec {
  const LayerEntry* layer;
  std::string name;
  Value master;  // ComputeT.
  Value copy;    // StorageT in the same layout, where kernels read that.
  bool loaded = false;
  bool trained = false;

  Parameter(const LayerEntry& entry, const ParameterSpec& spec)
      : ParameterSpec(spec), layer(&entry), name(entry.name + "." + suffix), master(format, name), copy(format, name) {
    if (file_shape.empty()) file_shape = format.shape;
    master.element = kCompute;
    master.lasting = true;
    copy.lasting = format.element != kCompute;
  }

  Value& used() { return copy.lasting ? copy : master; }
  Index packs() const { return divide_up(master.stored_count(), kLanes); }

  // A statistic that was neither loaded nor measured says nothing about the data.
  bool is_meaningful() const { return !statistic || loaded || trained; }

  void fill(const Device& device, Random random) const {
    const FillKernel kernel{settings, static_cast<double>(file_shape.item_size()), random, DenseOrder(master),
                            master.out()};
    launch_each({&device}, DenseOrder::grid(master.shape), kernel);
    refresh_copy(device);
  }

  void load(const Device& device, const Record& record) {
    upload(device, record, master);
    refresh_copy(device);
    loaded = true;
  }

  void refresh_copy(const Device& device) const {
    if (copy.lasting) launch_each({&device}, {packs()}, NarrowKernel{master.data<ComputeT>(), copy.data<StorageT>()});
  }
};

}  // namespace marvin

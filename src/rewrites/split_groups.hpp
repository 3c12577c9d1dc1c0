// cuDNN runs two groups much slower than two convolutions, even with the copies that part and join their channels.
#pragma once

#include "fuse_epilogue.hpp"
#include "split_concat.hpp"

namespace marvin {

// The two halves of the channels.
struct Halves : Layer {
  Layout wants(std::size_t /*i*/) const override { return Layout::Packed; }

  void connect(Graph& /*graph*/) override {
    for (Value* half : out) half->set(Format::packed(in[0]->shape.with(1, in[0]->shape.channels() / 2)));
  }

  static MARVIN_HOST_DEVICE void part(Cell cell, Index packs, PackIn x, PackOut first, PackOut second) {
    const Index pack = cell.index + cell.row * packs;
    const StoredPack<StorageT> halves[] = {x.stored(pack), x.stored(pack + packs)};
    first.put(cell, halves[0]), second.put(cell, halves[1]);
  }

  static MARVIN_HOST_DEVICE void join(Cell cell, Index packs, PackIn first, PackIn second, PackOut x) {
    const Index pack = cell.index + cell.row * packs;
    const StoredPack<StorageT> halves[] = {first.stored(cell), second.stored(cell)};
    x.put(pack, halves[0]), x.put(pack + packs, halves[1]);
  }

  void forward(Steps& steps) override {
    steps.each<part>(out[0]->packs(), out[0]->packs().columns, in[0], out[0], out[1]);
  }

  void backward(Steps& steps) override {
    steps.each<join>(out[0]->packs(), out[0]->packs().columns, steps.gradient(out[0]), steps.gradient(out[1]),
                     steps.gradient(in[0]));
  }
};

inline std::vector<Value*> halves_of(Graph& graph, const Layer& owner, Value* whole) {
  const auto* concat = producer_of<Concat>(whole);
  if (concat && concat->in.size() == 2 && concat->in[0]->shape == concat->in[1]->shape && whole->is_packed())
    return concat->in;
  return graph.derive(owner, {whole}, Halves(), 2)->producer->out;
}

inline Value* convolve_group(Graph& graph, const Convolution& conv, Value* input, Index group) {
  const Index outputs = conv.num_output / 2;
  const auto own = [=](Index output) { return output / outputs == group; };
  Value* weight = conv.in[Linear::kWeight];
  const Format filters = Linear::filters(weight->shape.with(0, outputs));
  const auto place = [=, strides = filters.strides()](Index filter, Index channel, Index tap) {
    return own(filter) ? strides(filter % outputs, channel, tap) : Rearrange::kNowhere;
  };
  const auto place_bias = [=](Index /*item*/, Index output, Index /*tap*/) {
    return own(output) ? output % outputs : Rearrange::kNowhere;
  };
  weight = graph.derive(conv, {weight}, Rearrange(filters, place));
  Value* bias = conv.in[Linear::kBias];
  if (bias) bias = graph.derive(conv, {bias}, Rearrange(Format::packed({1, outputs}), place_bias));

  PartialConvolution part({conv.geometry.items, input->pitch, outputs, 1, conv.geometry.window},
                          Format::packed(conv.out[0]->shape.with(1, outputs)));
  part.rectifier = conv.rectifier;
  Value* output = graph.derive(conv, {input, weight, bias, nullptr}, std::move(part));
  output->rectified = conv.out[0]->rectified;
  return output;
}

inline void split_groups(Graph& graph) {
  graph.rewrite_each<Convolution>([&](Convolution& conv) {
    const Geometry& g = conv.geometry;
    if (g.groups != 2 || conv.transposed || conv.in[Linear::kAddend]) return;
    if (g.group_in() % kLanes != 0 || g.group_out() % kLanes != 0) return;
    const std::vector<Value*> halves = halves_of(graph, conv, conv.in[Linear::kData]);
    const std::vector outputs{convolve_group(graph, conv, halves[0], 0), convolve_group(graph, conv, halves[1], 1)};
    bypass(conv, graph.derive(conv, outputs, Concat()));
  });
}

}  // namespace marvin

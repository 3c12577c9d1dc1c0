// A convolution of two joined tensors is the sum of a convolution of each. Where its output is narrower than they
// are, as after a U-Net's skip, passing that sum on is cheaper than joining them.
#pragma once

#include "../layers/concat.hpp"
#include "../layers/convolution.hpp"

namespace marvin {

// Takes its weights as an input.
struct PartialConvolution : Linear {
  Format target;

  PartialConvolution(const Geometry& part, Format format) : target(std::move(format)) { geometry = part; }

  void connect(Graph& /*graph*/) override { out[0]->set(target); }
};

inline void split_concat(Graph& graph) {
  graph.rewrite_each<Convolution>([&](Convolution& conv) {
    const Value* joined = conv.in[Linear::kData];
    const auto* concat = producer_of<Concat>(joined);
    if (!concat || concat->in.size() != 2 || joined->consumers.size() != 1 || conv.transposed || conv.group > 1) return;
    Value* first = concat->in[0];
    Value* second = concat->in[1];
    if (lesser(first->pitch, second->pitch) < conv.out[0]->pitch ||
        conv.out[0]->shape.positions() > joined->shape.positions())
      return;

    Value* weight = conv.in[Linear::kWeight];
    const auto weights_of = [&](const Value* part, Index start) {
      const Format format = Linear::filters(weight->shape.with(1, part->shape.channels()));
      const auto place = [start, strides = format.strides(), end = start + part->shape.channels()](
                             Index filter, Index channel, Index tap) {
        return channel >= start && channel < end ? strides(filter, channel - start, tap) : Rearrange::kNowhere;
      };
      return graph.derive(conv, {weight}, Rearrange(format, place));
    };
    conv.geometry.in_channels = first->pitch;
    conv.in[Linear::kAddend] = graph.derive(conv, {first, weights_of(first, 0), nullptr, nullptr},
                                            PartialConvolution(conv.geometry, *conv.out[0]));
    conv.geometry.in_channels = second->pitch;
    conv.in[Linear::kData] = second;
    conv.in[Linear::kWeight] = weights_of(second, first->shape.channels());
  });
}

}  // namespace marvin

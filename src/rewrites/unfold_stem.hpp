// A first convolution on very few channels would multiply mostly padding. Gathering neighbouring cells into the
// channels, and rearranging the filters to match, gives the same result from a shape that tensor cores like.
#pragma once

#include "../layers/convolution.hpp"
#include "../layers/data.hpp"
#include "fuse_epilogue.hpp"

namespace marvin {

// Packs a dense input, with the cells of a whole window as the channels of each output position.
struct Unfold : Layer {
  Window window;

  explicit Unfold(const Window& gathered) : window(gathered) {}

  bool narrows_input() const override { return true; }

  void connect(Graph& /*graph*/) override {
    const Shape& input = in[0]->shape;
    out[0]->set(Format::packed({input.items(), input.channels() * window.taps.positions, window.output.shape()}));
  }

  void forward(Steps& steps) override {
    const Index size = in[0]->shape.item_size();
    Unfolding(window, {.element = in[0]->element, .stored_size = size, .size = size, .is_checked = false}, {})
        .add_step(steps, nullptr, nullptr, in[0], nullptr, nullptr, out[0], "");
  }
};

// An axis is unfolded by its stride, which leaves a shorter filter of stride 1, or by its whole window, which leaves
// none. Starting from the last axis, whole windows are taken while the channels stay within `most_channels`.
inline Shape cells_to_unfold(const Window& window, Index channels, Index most_channels) {
  Shape cells(kAxes);
  for (int axis = 0; axis < kAxes; ++axis) cells[axis] = lesser<int>(window.stride[axis], window.taps.size[axis]);
  for (int axis = kAxes - 1; axis >= 0; --axis) {
    const Shape whole = cells.with(axis, window.taps.size[axis]);
    if (whole.count() * channels <= most_channels) cells = whole;
  }
  return cells;
}

inline void unfold_stems(Graph& graph) {
  graph.rewrite_each<Convolution>([&](Convolution& conv) {
    const auto* convert = producer_of<Convert>(conv.in[Linear::kData]);
    const Window window = conv.geometry.window;
    const Shape input = conv.in[Linear::kData]->shape;
    if (!convert || convert->in[0]->needs_gradient || conv.transposed || conv.group > 1 || window.is_dilated()) return;
    if (input.channels() > kLanes / 2 || input.item_size() > INT32_MAX / 2 || window.taps.positions == 1) return;

    // Our kernels read the input once whatever the taps, so they want few bytes. The libraries want many channels, and
    // without tensor cores a plain product is worth an input three times the size of the output.
    const Index most_channels = hopper::is_available(graph.model.device)
                                    ? kLanes
                                    : greater<Index>(6 * kLanes, kMixedPrecision ? 0 : 3 * conv.num_output);
    const Shape cells = cells_to_unfold(window, input.channels(), most_channels);
    if (cells[0] + cells[1] + cells[2] > Unfolding::kMostTaps) return;
    Shape taps(kAxes);
    Shape positions(kAxes);
    for (int axis = 0; axis < kAxes; ++axis) {
      taps[axis] = divide_up(window.taps.size[axis], cells[axis]);
      positions[axis] = window.output.size[axis] + taps[axis] - 1;
    }
    Window gathered = window;
    gathered.taps = Extent(cells);
    gathered.output = Extent(positions);
    Value* unfolded = conv.in[Linear::kData] = graph.derive(conv, {convert->in[0]}, Unfold(gathered));
    conv.geometry.in_channels = unfolded->pitch;
    conv.geometry.window = {gathered.output, window.output, Extent(taps)};

    const Format filters = Linear::filters({conv.num_output, unfolded->shape.channels(), taps});
    const auto place = [=, outer = conv.geometry.window.taps](Index filter, Index channel, Index tap) {
      Point coarse = window.taps.point(tap);
      Point fine = coarse;
      for (int axis = 0; axis < kAxes; ++axis)
        coarse.at[axis] /= static_cast<int>(cells[axis]), fine.at[axis] %= static_cast<int>(cells[axis]);
      return filters.strides()(filter, gathered.taps.row(fine) * input.channels() + channel, outer.row(coarse));
    };
    conv.in[Linear::kWeight] = graph.derive(conv, {conv.in[Linear::kWeight]}, Rearrange(filters, place));
  });
}

// A batch that is only read to be unfolded is gathered that way.
inline void unfold_data(Graph& graph) {
  graph.rewrite_each<DataLayer>([](DataLayer& data) {
    for (std::size_t i = 0; i < data.gathers.size(); ++i) {  // A batch that the host writes has none.
      auto* unfold = data.out[i] ? sole_consumer<Unfold>(data.out[i]) : nullptr;
      if (!unfold || !Unfolding::can_read(data.gathers[i])) continue;
      data.unfolded[i] = unfold->window;
      data.out[i]->set(*unfold->out[0]);
      bypass(*unfold, data.out[i]);
    }
  });
}

}  // namespace marvin

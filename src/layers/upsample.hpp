// Upsample: enlarges the spatial axes by whole factors.
#pragma once

#include "pooling.hpp"

namespace marvin {

struct Upsample : Layer {
  enum class Mode : std::uint8_t { Nearest, Linear };

  Mode mode = Mode::Nearest;
  Shape scale{2};
  Window window;  // Slides over the large tensor: each window holds the cells that one small cell contributes to.

  void describe(Attributes& attributes) override {
    attributes.choose("mode", mode, {"nearest", "linear"},
                      {.doc = "Linear interpolates between cell centres, as PyTorch's align_corners=False does."});
    attributes.add("scale", scale,
                   {.doc = "A whole factor for each spatial axis, or one for all.", .min = 1, .max = 512});
  }

  Layout wants(std::size_t /*i*/) const override { return Layout::Packed; }

  void connect(Graph& /*graph*/) override {
    const Shape& input = in[0]->shape;
    const Shape spatial = input.spatial();
    if (scale.rank() != 1 && scale.rank() != spatial.rank()) {
      fail("\"scale\" is ", scale, ", but the input has ", spatial.rank(), " spatial axes: ", spatial);
    }
    WindowSettings settings{.stride = scale, .padding = {}};
    for (const Index factor : scale) {
      settings.padding.push_back(mode == Mode::Linear ? factor / 2 : 0);
      settings.size.push_back(factor + 2 * settings.padding.back());
    }
    window = settings.over(spatial, WindowSettings::Sizing::Transposed);
    out[0]->set(Format::packed({input.items(), input.channels(), window.input.shape(spatial.rank())}));
    out[0]->field.clear();
  }

  // Falls linearly with the distance between the cells' centres. Beyond the outermost centres it stays 1.
  static MARVIN_HOST_DEVICE ComputeT weight(const Window& window, const Point& small, const Point& large) {
    ComputeT product = 1;
    ComputeT peak = 1;
    MARVIN_UNROLL
    for (int axis = 0; axis < kAxes; ++axis) {
      const int factor = window.stride[axis];
      const int half_cells = 2 * (large.at[axis] - small.at[axis] * factor) + 1 - factor;
      const bool outermost = small.at[axis] == (half_cells < 0 ? 0 : window.output.size[axis] - 1);
      product *= static_cast<ComputeT>(2 * factor - (outermost ? 0 : greater(half_cells, -half_cells)));
      peak *= static_cast<ComputeT>(2 * factor);
    }
    return product * (1 / peak);
  }

  static MARVIN_HOST_DEVICE void enlarge(Cell cell, const Window& window, Index packs, Mode mode, PackIn x, PackOut y) {
    const Point large = window.input.point(cell.row);
    const Box box = Box::covering(window, large);
    Pack sum{};
    MARVIN_EACH_POINT(small, box, large.item) {
      sum +=
          x[window.output.row(small) * packs + cell.column] * (mode == Mode::Linear ? weight(window, small, large) : 1);
    }
    y.put(cell, sum);
  }

  static MARVIN_HOST_DEVICE void collect(Cell cell, const Window& window, Index packs, Mode mode, PackIn dy,
                                         PackOut dx) {
    const Point small = window.output.point(cell.row);
    const Box box = Box::read_by(window, small);
    Pack sum{};
    MARVIN_EACH_POINT(large, box, small.item) {
      sum +=
          dy[window.input.row(large) * packs + cell.column] * (mode == Mode::Linear ? weight(window, small, large) : 1);
    }
    dx.put(cell, sum);
  }

  void forward(Steps& steps) override {
    steps.each<enlarge>(out[0]->packs(), window, out[0]->packs().columns, mode, in[0], out[0]);
  }

  void backward(Steps& steps) override {
    steps.each<collect>(in[0]->packs(), window, in[0]->packs().columns, mode, steps.gradient(out[0]),
                        steps.gradient(in[0]));
  }
};

inline const Register<Upsample> kUpsample{"Upsample", {.doc = "Enlarges 1, 2 or 3 spatial axes by whole factors."}};

}  // namespace marvin

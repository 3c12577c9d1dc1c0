// The whole command line, with one more layer type: a ReLU that learns a slope for each channel's negative numbers.
//
//   ./compile.sh --source examples/prelu.cu && examples/prelu train examples/prelu.json
#include "marvin.hpp"

namespace marvin {

struct PReLU : Layer {
  ParameterSettings slopes{.filler = ParameterSettings::Filler::Constant, .filler_param = 0.25};

  void describe(Attributes& attributes) override { slopes.describe(attributes, "weight"); }
  Layout wants(std::size_t /*input*/) const override { return Layout::Packed; }  // Channels last, as convolutions give.
  Grid grid() const { return {in[0]->packs().rows, in[0]->pitch}; }  // A row per position, a column per channel.

  void connect(Graph& graph) override {
    in.push_back(graph.parameter(*this, {"weight", Format::packed({1, in[0]->shape.channels()}, kCompute), slopes}));
  }

  // Forward, `from` is x. Backward, it is the output's gradient.
  static MARVIN_HOST_DEVICE void bend(Cell i, In slope, In x, In from, Out to) {
    to.put(i, x[i] > 0 ? from[i] : from[i] * slope[i.column]);
  }

  // A slope's gradient is the sum of the terms in its column.
  static MARVIN_HOST_DEVICE Lanes<ComputeT, 1> term(Cell i, In x, In dy) { return {{x[i] > 0 ? 0 : x[i] * dy[i]}}; }
  static MARVIN_HOST_DEVICE void store(Summed<Lanes<ComputeT, 1>> sum, Out to) { to.put(sum.column, sum.total[0]); }

  void forward(Steps& steps) override { steps.each<bend>(grid(), in[1], in[0], in[0], out[0]); }

  void backward(Steps& steps) override {
    Value *dy = steps.gradient(out[0]), *dx = steps.gradient(in[0]), *d_slopes = steps.gradient(in[1]);
    if (dx) steps.each<bend>(grid(), in[1], in[0], dy, dx);
    if (d_slopes) steps.sums(grid(), steps.bind<term>(in[0], dy), steps.bind<store>(d_slopes));
  }
};

const Register<PReLU> kPReLU{"PReLU", {.doc = "Multiplies negative numbers by a learned slope for each channel."}};

}  // namespace marvin

int main(int argc, char** argv) { return marvin::command_line(argc, argv); }

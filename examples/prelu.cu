// The whole command line, with one more layer type: a ReLU that learns a slope for each channel's negative numbers.
//
//   ./compile.sh --source examples/prelu.cu && examples/prelu train examples/prelu.json
#include "marvin.hpp"

namespace marvin {

struct PReLU : Layer {
  ParameterSettings slopes{.filler = ParameterSettings::Filler::Constant, .filler_param = 0.25};

  void describe(Attributes& attributes) override { slopes.describe(attributes, "weight"); }

  void connect(Graph& graph) override {
    in.push_back(graph.parameter(*this, {"weight", Format::dense({in[0]->shape.channels()}, kCompute), slopes}));
  }

  // Forward, `from` is x. Backward, it is the output's gradient. A row is one channel of one item.
  static MARVIN_HOST_DEVICE void bend(Cell cell, Index channels, In slope, In x, In from, Out to) {
    to.put(cell, x[cell] > 0 ? from[cell] : from[cell] * slope[cell.row % channels]);
  }

  // A slope's gradient is a sum down its column, which has a row for each position of each item.
  static MARVIN_HOST_DEVICE Lanes<ComputeT, 1> term(Cell cell, Index positions, In x, In dy) {
    const Index item = cell.row / positions, position = cell.row % positions;
    return {{lesser<ComputeT>(x(item, cell.column, position), 0) * dy(item, cell.column, position)}};
  }
  static MARVIN_HOST_DEVICE void store(Summed<Lanes<ComputeT, 1>> sum, Out to) { to.put(sum.column, sum.total[0]); }

  void bend_all(Steps& steps, Value* from, Value* to) {
    const Shape& shape = in[0]->shape;
    steps.each<bend>({shape.items() * shape.channels(), shape.positions()}, shape.channels(), in[1], in[0], from, to);
  }

  void forward(Steps& steps) override { bend_all(steps, in[0], out[0]); }

  void backward(Steps& steps) override {
    const Shape& shape = in[0]->shape;
    Value* dy = steps.gradient(out[0]);
    if (Value* dx = steps.gradient(in[0])) bend_all(steps, dy, dx);
    if (Value* d_slopes = steps.gradient(in[1])) {
      steps.sums({shape.items() * shape.positions(), shape.channels()}, steps.bind<term>(shape.positions(), in[0], dy),
                 steps.bind<store>(d_slopes));
    }
  }
};

const Register<PReLU> kPReLU{"PReLU", {.doc = "Multiplies negative numbers by a learned slope for each channel."}};

}  // namespace marvin

int main(int argc, char** argv) { return marvin::command_line(argc, argv); }

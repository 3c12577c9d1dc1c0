// The command line as a library, so that the tests run it in their own process, with one more layer.
#include "../src/marvin.hpp"

namespace {

// Outputs its own parameter, which lets a test read the gradient of another layer's input.
struct Variable : marvin::Layer {
  marvin::Shape shape;
  marvin::ParameterSettings settings;

  void describe(marvin::Attributes& attributes) override {
    attributes.add("dim", shape, {.doc = "The shape.", .min = 1, .required = "[2, 5, 6, 7]"});
    settings.describe(attributes, "weight");
  }

  void connect(marvin::Graph& graph) override {
    out[0]->set(marvin::Format::dense(shape));
    in = {graph.parameter(*this, {"weight", *out[0], settings})};
  }

  void forward(marvin::Steps& steps) override { marvin::Convert::move(steps, in[0], out[0]); }

  void backward(marvin::Steps& steps) override {
    marvin::Convert::move(steps, steps.gradient(out[0]), steps.gradient(in[0]));
  }
};

const marvin::Register<Variable> kVariable{"Variable", {.doc = "A parameter.", .min_inputs = 0, .max_inputs = 0}};

}  // namespace

extern "C" __attribute__((visibility("default"))) int marvin_main(int argc, const char** argv) {
  return marvin::command_line(argc, argv);
}

extern "C" __attribute__((visibility("default"))) int marvin_gpu_count() { return marvin::gpu_count(); }

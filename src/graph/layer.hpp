// What a layer owes the framework, and the registry of layer types.
#pragma once

#include <map>

#include "../net/attributes.hpp"
#include "../net/options.hpp"
#include "value.hpp"

namespace marvin {

class Graph;
class Steps;
struct LayerEntry;

// A layer of a net file that has several outputs becomes one of these per output. They share their parameters.
struct Layer {
  const LayerEntry* entry = nullptr;
  int share = 0;           // Which of the entry's outputs this is for.
  std::vector<Value*> in;  // The inputs, then the parameters. An optional one that is absent is null.
  std::vector<Value*> out;

  virtual ~Layer() = default;

  virtual void describe(Attributes& /*attributes*/) {}

  // The layout that input `i` is converted to before connect().
  virtual Layout wants(std::size_t /*i*/) const { return Layout::Dense; }

  // Checks the inputs, declares parameters, and sets each output's format. An output starts as a copy of in[0]'s.
  virtual void connect(Graph& /*graph*/) {}

  // Neither computes anything: they list the steps that every batch will run.
  virtual void forward(Steps& steps) = 0;
  virtual void backward(Steps& /*steps*/) {}

  // Responses that it reads as the previous batch left them, which must therefore be kept.
  virtual Names feedback() const { return {}; }

  // True if all that it does with its input is to store it as StorageT.
  virtual bool narrows_input() const { return false; }

  // True if, in testing, it needs to run only after weights are loaded.
  virtual bool rearranges_weights() const { return false; }

  // Multiplications and additions in forward, where they are worth counting.
  virtual double flops() const { return 0; }
};

struct LayerType {
  static constexpr int kAny = 1 << 20;

  enum class Outputs : std::uint8_t {
    Each,  // The inputs are shared out evenly, and each share gives one output.
    None,
    Many,  // One instance sees all inputs and all outputs.
  };

  const char* doc = "";
  int min_inputs = 1;
  int max_inputs = 1;
  Outputs outputs = Outputs::Each;
  Phase phase = TrainingTesting;
  std::unique_ptr<Layer> (*make)() = nullptr;
};

inline std::map<std::string, LayerType>& layer_types() {
  static auto* const types = new std::map<std::string, LayerType>;  // Outlives global nets.
  return *types;
}

// `inline const Register<Scale> kScale{"Scale", {.doc = "..."}};` lets net files say "type": "Scale".
template <class L>
struct Register {
  Register(const char* name, LayerType type) noexcept {
    type.make = []() -> std::unique_ptr<Layer> { return std::make_unique<L>(); };
    layer_types()[name] = type;
  }
};

// One object of the "layers" list.
struct LayerEntry {
  const Json* json = nullptr;
  const LayerType* type = nullptr;
  std::string type_name;
  std::string name;
  Names in;
  Names out;
  Phase phase = TrainingTesting;
  bool train_me = true;
  int index = 0;

  std::string owner() const { return text(type_name, " layer ", quote(name)); }
  std::string place() const { return json->place() + ": " + owner(); }
  bool runs_in(Phase current) const { return phase == current || phase == TrainingTesting; }
  bool is_data() const { return type->max_inputs == 0 && type->outputs == LayerType::Outputs::Many; }

  void describe(Attributes& attributes) {
    attributes.add("type", type_name, {.doc = "One of the types below.", .required = "\"Convolution\""});
    attributes.add("name", name, {.doc = "Starts the names of its parameters.", .required = "\"conv1\""});
    attributes.add("in", in, {.doc = "The responses that it reads."});
    attributes.add("out", out, {.doc = "The responses that it writes. One may be an input too."});
    attributes.choose("phase", phase, {"Training", "Testing", "TrainingTesting"}, {.doc = "When it runs."});
    attributes.add("train_me", train_me, {.doc = "False freezes its parameters."});
  }

  std::unique_ptr<Layer> instantiate(Attributes& attributes) const {
    std::unique_ptr<Layer> layer = type->make();
    layer->entry = this;
    layer->describe(attributes);
    return layer;
  }

  std::unique_ptr<Layer> instantiate() const {
    Attributes attributes(json, owner());
    return instantiate(attributes);
  }
};

}  // namespace marvin

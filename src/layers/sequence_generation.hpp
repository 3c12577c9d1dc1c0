// SequenceGeneration: feeds a net the symbol that it has just found likeliest, and prints the text.
#pragma once

#include "data.hpp"

namespace marvin {

struct SequenceGeneration : Layer {
  struct Printer : Feed {
    Model& model;
    const SequenceGeneration& layer;

    Printer(Model& owner, const SequenceGeneration& generation) : model(owner), layer(generation) {}

    void after_batch(Index batch) override {
      const auto letter = static_cast<char>(static_cast<int>(layer.letters[fetch<Index>(model.device, *layer.chosen)]));
      model.console().result(text(letter, (batch + 1) % layer.length == 0 ? "\n" : ""));
    }
  };

  std::string letters_file;
  Index length = 1;
  Index first_symbol = 0;
  std::string result;

  Record letters;
  Source* source = nullptr;
  Value* chosen = nullptr;

  void describe(Attributes& attributes) override {
    attributes.add("map2char", letters_file,
                   {.doc = "A file with the character of each symbol.", .required = "\"map2char.tensor\""});
    attributes.add("length", length, {.doc = "The symbols to generate.", .min = 1, .required = "1000"});
    attributes.add("seed", first_symbol, {.doc = "The number of the first symbol.", .min = 0, .required = "0"});
    attributes.add("result", result, {.doc = "The response that scores the next symbol.", .required = "\"prob\""});
    attributes.ignore({"temperature", "random"});
  }

  Names feedback() const override { return {result}; }

  void connect(Graph& graph) override {
    const Options& options = graph.model.options;
    if (out.size() != 2) fail("it takes two outputs, the symbol and the flag, but \"out\" has ", out.size());
    if (options.inputs.contains(entry->out[0]) || options.inputs.contains(entry->out[1]))
      fail("its outputs come from the net, so --input cannot replace them");
    if (options.shapes.contains(entry->out[0])) {
      letters.shape = options.shapes.at(entry->out[0]);
    } else {
      letters = read_tensor(graph.model.file.locate(letters_file));
      if (about(letters.element).size != 1)
        fail(quote(letters_file), " holds ", about(letters.element).name, " numbers, not characters");
      graph.feeds.push_back(std::make_unique<Printer>(graph.model, *this));
    }
    const Index symbols = letters.shape.count();
    if (first_symbol >= symbols) fail("\"seed\" is ", first_symbol, ", but there are only ", symbols, " symbols");
    source = &graph.sources.emplace_back(Source{entry, length, 1, graph.add_value(Format::array<Index>(1))});
    chosen = graph.lasting(Format::array<Index>(1));
    for (const int i : {0, 1}) {
      if (!out[i]) continue;
      out[i]->set(Format::dense({1, 1, i == 0 ? symbols : 1}));
      out[i]->source = source;
    }
  }

  // The lowest number among equals.
  static MARVIN_HOST_DEVICE Index likeliest(const Team& team, In scores, Index symbols) {
    Index best = 0;
    for (Index i = team.member; i < symbols; i += team.size) best = scores[i] > scores[best] ? i : best;
    const ComputeT score = scores[best];
    return -team.max(score == team.max(score) ? -best : 1 - symbols);
  }

  static MARVIN_HOST_DEVICE void choose(Team team, Index symbols, Index first, Index length, const Index* batch,
                                        In scores, Out one_hot, Out flag, Index* chosen, Index* real_items) {
    const bool continues = *batch % length != 0;
    const Index symbol = continues ? likeliest(team, scores, symbols) : first;
    for (Index i = team.member; one_hot && i < symbols; i += team.size) one_hot.put(i, i == symbol);
    if (team.member != 0) return;
    if (flag) flag.put(0, continues);
    *chosen = symbol;
    *real_items = 1;
  }

  void forward(Steps& steps) override {
    Value* scores = steps.graph.kept.at(result);
    const Index symbols = letters.shape.count();
    if (scores->shape.count() < symbols)
      fail("the result ", quote(result), " is ", scores->shape, ", too few scores for ", symbols, " symbols");
    steps.teams<choose>({1, symbols}, symbols, first_symbol, length, steps.graph.clock(), scores, out[0], out[1],
                        chosen, source->real_items);
  }
};

inline const Register<SequenceGeneration> kSequenceGeneration{
    "SequenceGeneration",
    data_layer_type("Generates text greedily and prints it. Its outputs suit an LSTM: the last symbol, one-hot as "
                    "[1, 1, symbols], and a flag that is 0 at the first step.",
                    TrainingTesting)};

}  // namespace marvin

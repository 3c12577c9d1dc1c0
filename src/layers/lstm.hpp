// LSTM: only the recurrent product is made step by step. Every other one covers all steps at once.
#pragma once

#include "../steps/convert.hpp"
#include "linear.hpp"
#include "lstm_resident.hpp"

namespace marvin {

struct Lstm : Layer {
  enum Input : std::uint8_t { kData, kFlags, kStatic, kWeight, kBias, kStaticWeight, kRecurrentWeight };

  LstmCell cell;
  ParameterSettings weight_settings;
  ParameterSettings bias_settings{.filler = ParameterSettings::Filler::Constant, .lr_mult = 2};

  Value* carried = nullptr;
  Value* recalled = nullptr;
  Value* memory = nullptr;
  Value* saved = nullptr;

  void describe(Attributes& attributes) override {
    attributes.add(
        "num_output", cell.units,
        {.doc = "Hidden units.", .min = 1, .max = double{kMaxAxis} / double{LstmCell::kGates}, .required = "4"});
    weight_settings.describe(attributes, "weight");
    bias_settings.describe(attributes, "bias");
    attributes.ignore({"debug_mode"});
  }

  Index rows() const { return cell.length * cell.streams; }
  Index gate_count() const { return LstmCell::kGates * cell.units; }
  Grid step_grid() const { return {cell.streams, out[0]->pitch}; }

  double flops() const override {
    const auto inputs = static_cast<double>(in[kData]->shape.count() + out[0]->shape.count() +
                                            (in[kStatic] ? in[kStatic]->shape.count() : 0));
    return 2 * inputs * static_cast<double>(gate_count());
  }

  void connect(Graph& graph) override {
    in.resize(kRecurrentWeight + 1);
    cell.length = in[kData]->shape.items();
    cell.streams = in[kData]->shape.channels();
    check_inputs();
    const auto as_rows = [&](Value* value, Index count) {
      return graph.derive(*this, {value}, Convert(Format::packed({count, value->shape.count() / count})));
    };
    const auto matrix = [&](const char* name, Index columns) {
      return graph.parameter(*this, {.suffix = name,
                                     .format = Linear::filters({gate_count(), columns}),
                                     .settings = weight_settings,
                                     .bare_name = true});
    };
    in[kData] = as_rows(in[kData], rows());
    in[kWeight] = matrix("x_transform.weight", in[kData]->shape.channels());
    in[kBias] = graph.parameter(*this, {.suffix = "x_transform.bias",
                                        .format = Format::packed({1, gate_count()}),
                                        .settings = bias_settings,
                                        .file_shape = {gate_count()},
                                        .bare_name = true});
    if (in[kStatic]) {
      in[kStatic] = as_rows(in[kStatic], cell.streams);
      in[kStaticWeight] = matrix("W_xc_x_static.weight", in[kStatic]->shape.channels());
    }
    in[kRecurrentWeight] = matrix("transform.weight", cell.units);
    out[0]->set(Format::packed({rows(), cell.units, 1}));
    out[0]->field.clear();
    carried = graph.model.shared(text("state/lstm/", +graph.phase, '/', entry->index, '/', share),
                                 Format::dense({2, cell.streams, cell.units, 2}, kCompute));
  }

  void check_inputs() const {
    const std::string sequence = text(quote(in[kData]->name), " is ", in[kData]->shape, ": ", cell.length, " steps of ",
                                      cell.streams, " streams");
    if (in[kFlags]->shape.count() != rows()) {
      fail("the flags ", quote(in[kFlags]->name), " are ", in[kFlags]->shape, ", but need one number per step and ",
           "stream, and ", sequence);
    }
    if (in[kStatic] && in[kStatic]->shape.items() != cell.streams) {
      fail("the static input ", quote(in[kStatic]->name), " is ", in[kStatic]->shape, ", but needs an item per ",
           "stream, and ", sequence);
    }
  }

  // The rows of one time step.
  Value* at_step(Steps& steps, Value* whole, Index t) const {
    const Format part = Format::packed(whole->shape.with(0, cell.streams));
    return steps.graph.part_of(whole, part, t * part.bytes());
  }

  static void multiply(Steps& steps, Unknown unknown, const OperandValues& values) {
    if (values.result(unknown))
      convolve(steps, unknown, {values.x->shape.items(), values.x->pitch, values.y->pitch}, values);
  }

  Value* gate_sums(Steps& steps, Index count) const { return steps.scratch(Format::packed({count, gate_count()})); }

  // False if the pass must go step by step.
  template <auto kPass, class... Arguments>
  bool add_whole_pass(Steps& steps, const Arguments&... arguments) const {
    const auto launch = resident::launcher<KernelFor<kPass>>(steps.graph.model.device, cell);
    if (!steps.fuses() || !launch) return false;
    const auto kernel = steps.bind<kPass>(cell, LstmCell::Span{0, cell.length}, in[kRecurrentWeight], arguments...);
    steps.add([=](const Queue& queue) { launch(queue, *kernel); }, true);
    return true;
  }

  template <class... Arguments>
  void recur_forward(Steps& steps, const Arguments&... arguments) const {
    if (add_whole_pass<LstmCell::forward<resident::Product<false>>>(steps, arguments...)) return;
    Value* from_past = gate_sums(steps, cell.streams);
    for (Index t = 0; t < cell.length; ++t) {
      multiply(steps, Unknown::Output, {at_step(steps, recalled, t), in[kRecurrentWeight], from_past});
      steps.each<LstmCell::forward<LstmCell::MadeProduct>>(step_grid(), cell, LstmCell::Span{t, t + 1}, from_past,
                                                           arguments...);
    }
  }

  template <class... Arguments>
  void recur_backward(Steps& steps, Value* d_sums, const Arguments&... arguments) const {
    if (add_whole_pass<LstmCell::backward<resident::Product<true>>>(steps, arguments..., d_sums)) return;
    Value* d_recalled = steps.scratch(Format::packed({cell.streams, cell.units}));
    for (Index t = cell.length - 1; t >= 0; --t) {
      steps.each<LstmCell::backward<LstmCell::MadeProduct>>(step_grid(), cell, LstmCell::Span{t, t + 1}, d_recalled,
                                                            arguments..., d_sums);
      if (t > 0) multiply(steps, Unknown::Input, {d_recalled, in[kRecurrentWeight], at_step(steps, d_sums, t)});
    }
  }

  void forward(Steps& steps) override {
    Value* from_input = gate_sums(steps, rows());
    Value* from_static = in[kStatic] ? gate_sums(steps, cell.streams) : nullptr;
    Value* clock = steps.graph.clock();
    recalled = steps.scratch(*out[0]);
    memory = steps.scratch(Format::dense({rows() + cell.streams, cell.units}, kCompute));
    if (out[0]->needs_gradient) saved = steps.scratch(Format::dense({rows(), gate_count()}, kCompute));

    multiply(steps, Unknown::Output, {in[kData], in[kWeight], from_input, in[kBias]});
    multiply(steps, Unknown::Output, {in[kStatic], in[kStaticWeight], from_static});
    steps.each<LstmCell::resume>(step_grid(), cell, clock, carried, in[kFlags], recalled, memory);
    recur_forward(steps, from_input, from_static, in[kFlags], saved, memory, recalled, out[0], clock, carried);
  }

  static MARVIN_HOST_DEVICE Pack term(Cell cell, PackIn values) { return values[cell]; }

  static void add_up_rows(Steps& steps, Value* values, Index count, Value* total) {
    const Grid grid{count, values->packs().count() / count};
    if (total) steps.sums(grid, steps.bind<term>(values), steps.bind<store_total>(total));
  }

  void backward(Steps& steps) override {
    Value* d_sums = gate_sums(steps, rows());
    Value* d_memory = steps.scratch(Format::dense({cell.streams, cell.units}, kCompute));
    recur_backward(steps, d_sums, in[kFlags], saved, memory, steps.gradient(out[0]), d_memory);
    Value* d_static_sums =
        steps.gradient(in[kStatic]) || steps.gradient(in[kStaticWeight]) ? gate_sums(steps, cell.streams) : nullptr;
    add_up_rows(steps, d_sums, cell.length, d_static_sums);

    steps.begin(this, "input gradient");
    multiply(steps, Unknown::Input, {steps.gradient(in[kData]), in[kWeight], d_sums});
    multiply(steps, Unknown::Input, {steps.gradient(in[kStatic]), in[kStaticWeight], d_static_sums});
    steps.begin(this, "weight gradient");
    add_up_rows(steps, d_sums, rows(), steps.gradient(in[kBias]));
    multiply(steps, Unknown::Filter, {in[kData], steps.gradient(in[kWeight]), d_sums});
    multiply(steps, Unknown::Filter, {recalled, steps.gradient(in[kRecurrentWeight]), d_sums});
    multiply(steps, Unknown::Filter, {in[kStatic], steps.gradient(in[kStaticWeight]), d_static_sums});
  }
};

inline const Register<Lstm> kLstm{
    "LSTM",
    {.doc = "Takes T steps of N streams as [T, N, ...]; flags [T, N, 1], where 0 starts a sequence and 1 continues it, "
            "also from the batch before; and an optional static input [N, ...]. The output is [T*N, num_output, 1]. "
            "Gradients stop at the start of a batch, and the flags get none.",
     .min_inputs = 2,
     .max_inputs = 3}};

}  // namespace marvin

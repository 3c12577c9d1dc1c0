// GroupNormalization: each item's groups of channels get zero mean and unit variance, then a learned scale and shift.
#pragma once

#include "../steps/steps.hpp"

namespace marvin {

// Both directions add up two terms per item and channel, combine those by group, and then make one more pass.
struct GroupNormalization : Layer {
  enum Input : std::uint8_t { kData, kWeight, kBias };

  // The small tables have an entry per item and pack. Their padding lanes hold anything.
  using Sums = Lanes<ComputeT, 2 * kLanes>;

  struct alignas(16) Statistics {
    Pack mean;
    Pack inverse_deviation;
    Pack gain;  // That times the weight.
  };

  // What the statistics add to the input's gradient: slope * (x - mean) + offset.
  struct alignas(16) Correction {
    Pack slope;
    Pack offset;
  };

  struct Sizes {
    Divisor positions;
    Divisor packs;
    Divisor groups;
    Index items;
    Index channels;
    Index group_size;

    struct Slot {
      Index channel;
      Index entry;
      int lane;
    };

    MARVIN_HOST_DEVICE Slot slot(Index item, Index channel) const {
      return {channel, item * packs + channel / kLanes, static_cast<int>(channel % kLanes)};
    }

    // A team works on one group of one item.
    MARVIN_HOST_DEVICE Slot slot_in(const Team& team, Index member) const {
      const auto [item, group] = groups.divide(team.row);
      return slot(item, group * group_size + member);
    }

    MARVIN_HOST_DEVICE Index entry_of(Cell pack) const {
      return positions.divide(pack.row).quotient * packs + pack.column;
    }

    MARVIN_HOST_DEVICE Index pack_of(Index entry, Index position) const {
      const auto [item, column] = packs.divide(entry);
      return (item * positions + position) * packs + column;
    }
  };

  Index group = 0;
  ComputeT epsilon = 1e-5;
  ParameterSettings weight_settings{.filler = ParameterSettings::Filler::Constant, .filler_param = 1};
  ParameterSettings bias_settings{.filler = ParameterSettings::Filler::Constant};

  Sizes sizes{};
  Value* statistics = nullptr;

  void describe(Attributes& attributes) override {
    attributes.add("group", group,
                   {.doc = "The number of groups. 0 is one per channel: instance normalisation.", .min = 0});
    attributes.add("epsilon", epsilon, {.doc = "Added to the variance.", .min = 1e-30});
    weight_settings.describe(attributes, "weight");
    bias_settings.describe(attributes, "bias");
  }

  Layout wants(std::size_t /*i*/) const override { return Layout::Packed; }

  void connect(Graph& graph) override {
    const Shape shape = in[kData]->shape;
    const Index channels = shape.channels();
    const Index groups = group > 0 ? group : channels;
    if (channels % groups != 0) fail("\"group\" is ", group, ", which must divide the ", channels, " input channels");
    out[0]->set(Format::packed(shape));
    out[0]->field.clear();  // Every position depends on the whole item.
    sizes = {shape.positions(), out[0]->pitch / kLanes, groups, shape.items(), channels, channels / groups};

    const Format format = Format::packed({1, channels}, kCompute);
    const Shape in_file = format.shape.extended_to(shape.rank());
    in.push_back(graph.parameter(*this, {"weight", format, weight_settings, in_file}));
    in.push_back(graph.parameter(*this, {"bias", format, bias_settings, in_file}));
  }

  Index entries() const { return sizes.items * sizes.packs; }
  Grid by_position() const { return {sizes.positions, entries()}; }
  Grid by_group() const { return {sizes.items * sizes.groups, sizes.group_size}; }

  static MARVIN_HOST_DEVICE void keep(const Summed<Sums>& sum, Sums* sums) { sums[sum.column] = sum.total; }

  // Squares are taken about a rough mean. About zero, a large mean would cancel the variance's digits.
  static MARVIN_HOST_DEVICE void guess_mean(Index entry, const Sizes& sizes, PackIn x, ComputeT* guesses) {
    constexpr int kSamples = 16;
    constexpr double kGoldenRatio = 0.6180339887498949;  // Its multiples fall in step with no axis.
    Pack sum{};
    MARVIN_UNROLL
    for (int sample = 1; sample <= kSamples; ++sample) {
      const auto position = static_cast<Index>(sample * kGoldenRatio * static_cast<double>(sizes.positions));
      sum += x[sizes.pack_of(entry, sizes.positions.divide(position).remainder)];
    }
    store_pack(guesses, entry, sum * (ComputeT{1} / kSamples));
  }

  static MARVIN_HOST_DEVICE Sums moments(Cell cell, const Sizes& sizes, PackIn x, const ComputeT* guesses) {
    const Pack values = x[sizes.pack_of(cell.column, cell.row)];
    const Pack guess = load_pack(guesses, cell.column);
    Sums terms;
    MARVIN_EACH_LANE(lane) {
      terms[lane] = values[lane] - guess[lane];
      terms[kLanes + lane] = terms[lane] * terms[lane];
    }
    return terms;
  }

  static MARVIN_HOST_DEVICE void measure(Team team, const Sizes& sizes, ComputeT epsilon, const ComputeT* guesses,
                                         const Sums* sums, In weight, Statistics* statistics) {
    const auto positions = static_cast<double>(sizes.positions);
    const auto channels = static_cast<double>(sizes.group_size);
    double mean = 0;
    for (Index i = team.member; i < sizes.group_size; i += team.size) {
      const auto [channel, entry, lane] = sizes.slot_in(team, i);
      mean += guesses[entry * kLanes + lane] + sums[entry][lane] / positions;
    }
    mean = team.sum(mean) / channels;
    double variance = 0;
    for (Index i = team.member; i < sizes.group_size; i += team.size) {
      const auto [channel, entry, lane] = sizes.slot_in(team, i);
      const double miss = guesses[entry * kLanes + lane] - mean;
      variance += (sums[entry][kLanes + lane] + 2 * miss * sums[entry][lane]) / positions + miss * miss;
    }
    const auto inverse = static_cast<ComputeT>(1 / std::sqrt(greater(team.sum(variance) / channels, 0.0) + epsilon));
    for (Index i = team.member; i < sizes.group_size; i += team.size) {
      const auto [channel, entry, lane] = sizes.slot_in(team, i);
      statistics[entry].mean[lane] = static_cast<ComputeT>(mean);
      statistics[entry].inverse_deviation[lane] = inverse;
      statistics[entry].gain[lane] = inverse * weight[channel];
    }
  }

  static MARVIN_HOST_DEVICE void normalise(Cell cell, const Sizes& sizes, const Statistics* statistics,
                                           const ComputeT* bias, PackIn x, PackOut y) {
    const Statistics own = statistics[sizes.entry_of(cell)];
    const Pack values = x[cell];
    Pack result = load_pack(bias, cell.column);
    MARVIN_EACH_LANE(lane) result[lane] += (values[lane] - own.mean[lane]) * own.gain[lane];
    y.put(cell, trimmed(result, cell.column, sizes.channels));
  }

  void forward(Steps& steps) override {
    Value* guesses = steps.scratch(Format::array<Pack>(entries()));
    Value* sums = steps.scratch(Format::array<Sums>(entries()));
    statistics = steps.scratch(Format::array<Statistics>(entries()));
    steps.each<guess_mean>({entries()}, sizes, in[kData], guesses);
    add_up<moments>(steps, sums, in[kData], guesses);
    steps.teams<measure>(by_group(), sizes, epsilon, guesses, sums, in[kWeight], statistics);
    steps.each<normalise>(out[0]->packs(), sizes, statistics, in[kBias], in[kData], out[0]);
  }

  template <auto kTerms, class... Values>
  void add_up(Steps& steps, Value* sums, Values*... values) const {
    steps.sums(by_position(), steps.bind<kTerms>(sizes, values...), steps.bind<keep>(sums));
  }

  static MARVIN_HOST_DEVICE Sums gradient_moments(Cell cell, const Sizes& sizes, const Statistics* statistics, PackIn x,
                                                  PackIn dy) {
    const Index pack = sizes.pack_of(cell.column, cell.row);
    const Statistics own = statistics[cell.column];
    const Pack values = x[pack];
    const Pack gradients = dy[pack];
    Sums terms;
    MARVIN_EACH_LANE(lane) {
      terms[lane] = gradients[lane];
      terms[kLanes + lane] = gradients[lane] * (values[lane] - own.mean[lane]) * own.inverse_deviation[lane];
    }
    return terms;
  }

  static MARVIN_HOST_DEVICE void to_parameters(Team team, const Sizes& sizes, const Sums* sums, Out weight, Out bias) {
    ComputeT of_weight = 0;
    ComputeT of_bias = 0;
    for (Index item = team.member; team.row < sizes.channels && item < sizes.items; item += team.size) {
      const auto [channel, entry, lane] = sizes.slot(item, team.row);
      of_bias += sums[entry][lane];
      of_weight += sums[entry][kLanes + lane];
    }
    of_weight = team.sum(of_weight);
    of_bias = team.sum(of_bias);
    if (team.member == 0) weight.put(team.row, of_weight), bias.put(team.row, of_bias);
  }

  static MARVIN_HOST_DEVICE void correct(Team team, const Sizes& sizes, const Statistics* statistics, const Sums* sums,
                                         Correction* corrections) {
    ComputeT offset = 0;
    ComputeT slope = 0;
    for (Index i = team.member; i < sizes.group_size; i += team.size) {
      const auto [channel, entry, lane] = sizes.slot_in(team, i);
      offset -= statistics[entry].gain[lane] * sums[entry][lane];
      slope -= statistics[entry].gain[lane] * sums[entry][kLanes + lane] * statistics[entry].inverse_deviation[lane];
    }
    const auto count = static_cast<ComputeT>(sizes.group_size * sizes.positions);
    offset = team.sum(offset) / count;
    slope = team.sum(slope) / count;
    for (Index i = team.member; i < sizes.group_size; i += team.size) {
      const auto [channel, entry, lane] = sizes.slot_in(team, i);
      corrections[entry].slope[lane] = slope;
      corrections[entry].offset[lane] = offset;
    }
  }

  static MARVIN_HOST_DEVICE void pass_back(Cell cell, const Sizes& sizes, const Statistics* statistics,
                                           const Correction* corrections, PackIn x, PackIn dy, PackOut dx) {
    const Statistics own = statistics[sizes.entry_of(cell)];
    const Correction correction = corrections[sizes.entry_of(cell)];
    const Pack values = x[cell];
    Pack result = dy[cell];
    MARVIN_EACH_LANE(lane) {
      result[lane] = result[lane] * own.gain[lane] + (values[lane] - own.mean[lane]) * correction.slope[lane] +
                     correction.offset[lane];
    }
    dx.put(cell, trimmed(result, cell.column, sizes.channels));
  }

  void backward(Steps& steps) override {
    Value* dy = steps.gradient(out[0]);
    Value* sums = steps.scratch(Format::array<Sums>(entries()));
    add_up<gradient_moments>(steps, sums, statistics, in[kData], dy);
    if (Value* weight = steps.gradient(in[kWeight])) {
      steps.teams<to_parameters>({weight->pitch, sizes.items}, sizes, sums, weight, steps.gradient(in[kBias]));
    }
    if (Value* dx = steps.gradient(in[kData])) {
      Value* corrections = steps.scratch(Format::array<Correction>(entries()));
      steps.teams<correct>(by_group(), sizes, statistics, sums, corrections);
      steps.each<pass_back>(dx->packs(), sizes, statistics, corrections, in[kData], dy, dx);
    }
  }
};

inline const Register<GroupNormalization> kGroupNormalization{
    "GroupNormalization",
    {.doc = "Normalises groups of channels within each item, then scales and shifts each channel. It does not depend "
            "on the batch, so it suits batches of one or two."}};

}  // namespace marvin

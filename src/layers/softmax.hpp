// Softmax over the channels of each item and position.
#pragma once

#include "../steps/steps.hpp"

namespace marvin {

// The rows of a loop in which a team works through the channels of one item and position, in any layout.
struct ChannelRows {
  Divisor positions;
  Index channels;

  explicit ChannelRows(const Shape& shape) : positions(shape.positions()), channels(shape.channels()) {}
  ChannelRows() = default;

  static Grid grid(const Shape& shape) { return {shape.items() * shape.positions(), shape.channels()}; }
};

// The channels of one item and position.
struct Channels {
  Team team;
  Index item;
  Index position;
  Index count;

  MARVIN_HOST_DEVICE Channels(Team members, const ChannelRows& rows) : team(members), count(rows.channels) {
    const auto [n, p] = rows.positions.divide(team.row);
    item = n;
    position = p;
  }

  MARVIN_HOST_DEVICE ComputeT read(const In& tensor, Index channel) const { return tensor(item, channel, position); }
  MARVIN_HOST_DEVICE void put(const Out& tensor, Index channel, ComputeT value) const {
    tensor.put(item, channel, position, value);
  }

  // A packed tensor has the padded channel count as its position's stride; a dense one has 1.
  MARVIN_HOST_DEVICE void clear_padding(const Out& tensor) const {
    for (Index c = count + team.member; c < tensor.strides.position; c += team.size) put(tensor, c, 0);
  }
};

// This member's share of the channels.
#define MARVIN_EACH_CHANNEL(c, channels) \
  for (Index c = (channels).team.member; (c) < (channels).count; (c) += (channels).team.size)

struct Normaliser {
  ComputeT largest;
  ComputeT sum = 0;

  MARVIN_HOST_DEVICE Normaliser(const Channels& channels, const In& x) : largest(channels.read(x, 0)) {
    MARVIN_EACH_CHANNEL(c, channels) largest = greater(largest, channels.read(x, c));
    largest = channels.team.max(largest);
    MARVIN_EACH_CHANNEL(c, channels) sum += std::exp(channels.read(x, c) - largest);
    sum = channels.team.sum(sum);
  }

  MARVIN_HOST_DEVICE ComputeT probability(ComputeT x) const { return std::exp(x - largest) / sum; }
  MARVIN_HOST_DEVICE ComputeT log_probability(ComputeT x) const { return x - largest - std::log(sum); }
};

struct Softmax : Layer {
  void describe(Attributes& attributes) override { attributes.ignore({"stable_gradient"}); }
  Layout wants(std::size_t /*i*/) const override { return Layout::Any; }
  void connect(Graph& /*graph*/) override { out[0]->set(Format::dense(in[0]->shape)); }

  static MARVIN_HOST_DEVICE void normalise(Team team, const ChannelRows& rows, In x, Out y) {
    const Channels channels(team, rows);
    const Normaliser normaliser(channels, x);
    MARVIN_EACH_CHANNEL(c, channels) channels.put(y, c, normaliser.probability(channels.read(x, c)));
  }

  static MARVIN_HOST_DEVICE void pass_back(Team team, const ChannelRows& rows, In y, In dy, Out dx) {
    const Channels channels(team, rows);
    ComputeT dot = 0;
    MARVIN_EACH_CHANNEL(c, channels) dot += channels.read(y, c) * channels.read(dy, c);
    dot = team.sum(dot);
    MARVIN_EACH_CHANNEL(c, channels) channels.put(dx, c, channels.read(y, c) * (channels.read(dy, c) - dot));
    channels.clear_padding(dx);
  }

  // A few classes at many positions, as in segmentation, are one pack for each thread.
  static MARVIN_HOST_DEVICE void normalise_pack(Cell cell, int classes, Index positions, PackIn x, Out y) {
    Pack values = x[cell];
    ComputeT largest = values[0];
    ComputeT sum = 0;
    MARVIN_EACH_LANE(c) largest = c < classes ? greater(largest, values[c]) : largest;
    MARVIN_EACH_LANE(c) sum += values[c] = c < classes ? std::exp(values[c] - largest) : 0;
    y.put_spaced(cell.row * classes * positions + cell.column, static_cast<int>(positions), values * (1 / sum),
                 classes);
  }

  void forward(Steps& steps) override {
    const Shape& shape = in[0]->shape;
    if (in[0]->pitch == kLanes && shape.item_size() <= INT32_MAX)
      return steps.each<normalise_pack>({shape.items(), shape.positions()}, shape.channels(), shape.positions(), in[0],
                                        out[0]);
    steps.teams<normalise>(ChannelRows::grid(in[0]->shape), ChannelRows(in[0]->shape), in[0], out[0]);
  }

  void backward(Steps& steps) override {
    steps.teams<pass_back>(ChannelRows::grid(in[0]->shape), ChannelRows(in[0]->shape), out[0], steps.gradient(out[0]),
                           steps.gradient(in[0]));
  }
};

inline const Register<Softmax> kSoftmax{
    "Softmax",
    {.doc = "Turns the channels of each item and position into probabilities. Followed by a multinomial Loss, "
            "the two are computed as one stable step."}};

}  // namespace marvin

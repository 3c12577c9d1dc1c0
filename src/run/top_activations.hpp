// The patches of the data that excite chosen channels most.
#pragma once

#include "tester.hpp"

namespace marvin {

// Which cells of the data each position of a response depends on.
class Patches {
 public:
  using Number = std::conditional_t<kStorage == Element::BFloat16, ComputeT, StorageT>;

  Patches(const Value& data, const Value& response) : data_(data.shape), positions_(response.shape.spatial()) {
    const std::size_t rank = positions_.size();
    for (const Value* value : {&data, &response}) {
      if (value->field.empty() || value->field.size() != value->shape.spatial().size())
        fail("the positions of ", quote(value->name), " do not stand for patches of the net's input");
    }
    bool follows =
        data.field.size() == rank && data.source == response.source && data_.items() == response.shape.items();
    for (std::size_t axis = 0; follows && axis < rank; ++axis) {
      const Field& cell = data.field[axis];
      const Field& field = response.field[axis];
      follows = cell.gap > 0 && field.size >= cell.size;
      fields_.push_back(
          {(field.size - cell.size) / cell.gap + 1, field.gap / cell.gap, (field.offset - cell.offset) / cell.gap});
    }
    if (!follows) fail(quote(response.name), " is not computed from patches of ", quote(data.name));
    for (const Field& field : fields_) shape_.push_back(static_cast<Index>(field.size));
    shape_.check_limits();
  }

  // Cells outside the data are 0.
  Record cut(const Record& batch, Index item, Index position) const {
    std::vector<Number> cells(shape_.count());
    for (Index i = 0; i < std::ssize(cells); ++i) {
      const Index offset = source(position, i);
      cells[i] = static_cast<Number>(static_cast<ComputeT>(offset < 0 ? 0 : batch[item * data_.item_size() + offset]));
    }
    return Record::of("", kElementOf<Number>, shape_, std::move(cells));
  }

 private:
  Index source(Index position, Index cell) const {
    Index offset = 0;
    Index stride = 1;
    for (int axis = positions_.rank() - 1; axis >= 0; --axis) {
      const Field& field = fields_[axis];
      const double start = field.offset + field.gap * static_cast<double>(position % positions_[axis]);
      const Index at = static_cast<Index>(std::floor(start)) + cell % shape_[axis + 1];
      if (at < 0 || at >= data_[axis + 2]) return -1;
      offset += at * stride;
      stride *= data_[axis + 2];
      position /= positions_[axis];
      cell /= shape_[axis + 1];
    }
    return offset + cell * stride;
  }

  Shape data_;
  Shape positions_;
  Shape shape_{data_.channels()};
  std::vector<Field> fields_;
};

// The best patches so far for one channel.
class Ranking {
 public:
  Ranking(const Value& data, const Value& response, Index channel, Index top)
      : patches_(data, response), channel_(channel), top_(top), name_(text(printable(response.name), '_', channel)) {
    if (channel >= response.shape.channels())
      fail("there is no channel ", channel, " in ", quote(response.name), ", which is ", response.shape);
  }

  // A response's name may hold slashes, which must not lead to another folder.
  std::string file(const std::string& prefix) const {
    std::string name = name_;
    std::replace(name.begin(), name.end(), '/', '_');
    return prefix + name + ".tensor";
  }

  void add(const Record& data, const Record& response, Index items) {
    const Index positions = response.shape.positions();
    for (Index item = 0; item < items; ++item) {
      for (Index position = 0; position < positions; ++position) {
        const double score = response[(item * response.shape.channels() + channel_) * positions + position];
        if (std::ssize(best_) == top_ && score <= best_.rbegin()->first) continue;
        if (std::ssize(best_) == top_) best_.erase(std::prev(best_.end()));
        best_.emplace(score, Hit{item, position, {}});
      }
    }
    for (auto& [score, hit] : best_) {
      if (!hit.patch.data) hit.patch = patches_.cut(data, hit.item, hit.position);
    }
  }

  void save(const std::string& prefix, Console& console) const {
    std::string line = name_ + ':';
    std::vector<Record> records;
    for (const auto& [score, hit] : best_) {
      line += text(' ', score);
      records.push_back(hit.patch);
    }
    write_records(file(prefix), records);
    console.result(line + '\n');
  }

 private:
  struct Hit {
    Index item;
    Index position;
    Record patch;  // Cut only if the hit outlasts its batch. An initializer here crashes nvcc 12.9 with g++ 14.
  };

  Patches patches_;
  Index channel_;
  Index top_;
  std::string name_;
  std::multimap<double, Hit, std::greater<>> best_;
};

struct ActivationRequest {
  Names weight_files;
  std::string data;
  Names responses;
  std::vector<std::vector<Index>> channels;  // A list per response.
  std::string prefix;
  Index top = 1;
  Index most_batches = 1;
};

// Scans the data of `data_phase` once, in order, with every layer behaving as in testing.
inline void save_top_activations(Model& model, Phase data_phase, const ActivationRequest& request) {
  Goal goal{.data_phase = data_phase, .kept = request.responses, .losses = false, .for_files = true};
  goal.kept.push_back(request.data);
  const std::unique_ptr<Graph> written = GraphBuilder(model, goal).build();
  std::vector<std::pair<std::size_t, Ranking>> rankings;
  Names outputs;
  for (std::size_t i = 0; i < request.responses.size(); ++i) {
    for (const Index channel : request.channels[i]) {
      rankings.emplace_back(i, Ranking(*written->responses.at(request.data),
                                       *written->responses.at(request.responses[i]), channel, request.top));
      outputs.push_back(rankings.back().second.file(request.prefix));
    }
  }
  Names inputs = input_files(model);
  inputs.insert(inputs.end(), request.weight_files.begin(), request.weight_files.end());
  refuse_overwriting(outputs, inputs);
  model.allocate_parameters();
  for (const std::string& file : request.weight_files) load_weights(model, file);
  require_weights(model, request.weight_files);
  for (const std::string& output : outputs) const OutputFile trial(output);

  Program program(model, goal);
  Program::load({&program});
  model.set_batches(Testing, 0);
  std::vector<const Value*> kept;
  for (const std::string& name : goal.kept) kept.push_back(program.graph().kept.at(name));
  Readout readout(program.graph(), kept);
  const auto record = [&](std::size_t i) {
    return Record{"", kept[i]->element, kept[i]->shape, &readout.get<char>(i)};
  };
  const Source* source = written->responses.at(request.data)->source;
  const Index batches = lesser(request.most_batches, source ? source->batches() : 1);
  const Index rows = kept.back()->shape.items();
  for (Index batch = 0; batch < batches; ++batch) {
    program.run();
    readout.request();
    readout.collect();
    const Index items = source ? real_rows(rows, source->items_in(batch), source->batch_size) : rows;
    for (auto& [response, ranking] : rankings) ranking.add(record(kept.size() - 1), record(response), items);
    model.console().progress("Scanning", (batch + 1) * rows, batches * rows, "");
  }
  for (const auto& [response, ranking] : rankings) ranking.save(request.prefix, model.console());
}

}  // namespace marvin

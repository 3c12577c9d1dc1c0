// The arithmetic of an LSTM. A thread takes one unit of one stream through one time step, or through all.
#pragma once

#include "../device/launch.hpp"

namespace marvin {

// Rows are numbered t * streams + n. Grids have a column for each stored channel, so that padding gets its zeros.
struct LstmCell {
  enum Gate : std::uint8_t { kInput, kForget, kOutput, kCandidate, kGates };

  // What one batch hands to the next. Batch b reads slot b % 2 and writes the other, so it can be run again.
  struct State {
    ComputeT h;
    ComputeT c;
  };

  using Gates = Lanes<ComputeT, kGates>;

  Index length = 1;
  Index streams = 1;
  Index units = 1;

  // The time steps of one launch.
  struct Span {
    Index first;
    Index end;
  };

  MARVIN_HOST_DEVICE Index pitch() const { return round_up(units, kLanes); }
  MARVIN_HOST_DEVICE Index gate_pitch() const { return round_up(kGates * units, kLanes); }
  MARVIN_HOST_DEVICE Index gate_at(Index row, int gate, Index unit) const {
    return row * gate_pitch() + gate * units + unit;
  }

  // The recurrent product of a single step, which the launch before has made.
  struct MadeProduct {
    const LstmCell& lstm;
    Cell cell;
    const StorageT* result;

    MARVIN_HOST_DEVICE Gates to_gates(ComputeT /*recalled*/) const {
      return lstm.gates_of(cell.row, cell.column, result);
    }
    MARVIN_HOST_DEVICE ComputeT from_gates(const Gates& /*gradients*/) const {
      return cell.column < lstm.units ? widen(result[cell.row * lstm.pitch() + cell.column]) : 0;
    }
  };

  MARVIN_HOST_DEVICE Gates gates_of(Index row, Index unit, const StorageT* sums) const {
    Gates gates{};
    MARVIN_UNROLL
    for (int gate = 0; sums && unit < units && gate < kGates; ++gate)
      gates[gate] = widen(sums[gate_at(row, gate, unit)]);
    return gates;
  }

  MARVIN_HOST_DEVICE Index slot(Index batch, Cell cell) const {
    return (batch % 2 * streams + cell.row) * units + cell.column;
  }

  static MARVIN_HOST_DEVICE ComputeT sigmoid(ComputeT x) { return 1 / (1 + std::exp(-x)); }

  // `recalled` is each step's h of the step before, times its flag. `memory` is each step's c of the step before, and
  // then the last c.
  static MARVIN_HOST_DEVICE void resume(Cell cell, const LstmCell& self, const Index* batch, const State* carried,
                                        In flags, Out recalled, ComputeT* memory) {
    if (cell.column >= self.units) return recalled.put(cell.row, cell.column, 0, 0);
    const State state = carried[self.slot(*batch, cell)];
    recalled.put(cell.row, cell.column, 0, flags[cell.row] * state.h);
    memory[cell.row * self.units + cell.column] = state.c;
  }

  // `factor` is what a Product is made from. Threads beyond the units only take part in the products.
  template <class Product>
  static MARVIN_HOST_DEVICE void forward(Cell cell, const LstmCell& self, Span span, const StorageT* factor,
                                         const StorageT* from_input, const StorageT* from_static, In flags,
                                         Gates* saved, ComputeT* memory, StorageT* recalled, StorageT* output,
                                         const Index* batch, State* carried) {
    const Product product{self, cell, factor};
    const Index unit = cell.column;
    const bool real = unit < self.units;
    const Gates fixed = self.gates_of(cell.row, unit, from_static);
    Index row = span.first * self.streams + cell.row;
    ComputeT flag = real ? flags[row] : 0;
    ComputeT past = real ? widen(recalled[row * self.pitch() + unit]) : 0;
    ComputeT c = real ? memory[row * self.units + unit] : 0;
    for (Index t = span.first; t < span.end; ++t, row += self.streams) {
      const Index next = row + self.streams;
      const bool is_last = t + 1 == self.length;
      StorageT given[kGates] = {};  // On their way while the product is made.
      MARVIN_UNROLL
      for (int gate = 0; real && gate < kGates; ++gate) given[gate] = from_input[self.gate_at(row, gate, unit)];
      const ComputeT next_flag = real && !is_last ? flags[next] : 0;
      Gates gates = product.to_gates(past);
      ComputeT h = 0;
      if (real) {
        MARVIN_UNROLL
        for (int gate = 0; gate < kGates; ++gate) {
          const ComputeT sum = widen(given[gate]) + gates[gate] + fixed[gate];
          gates[gate] = gate == kCandidate ? std::tanh(sum) : sigmoid(sum);
        }
        c = flag * gates[kForget] * c + gates[kInput] * gates[kCandidate];
        h = gates[kOutput] * std::tanh(c);
        memory[next * self.units + unit] = c;
        if (saved) saved[row * self.units + unit] = gates;
        if (is_last) carried[self.slot(*batch + 1, cell)] = {h, c};
      }
      flag = next_flag;
      past = flag * h;
      if (unit >= self.pitch()) continue;
      output[row * self.pitch() + unit] = narrow(h);
      if (!is_last) recalled[next * self.pitch() + unit] = narrow(past);
    }
  }

  // `d_memory` comes from the step after the span. `d_sums` gets the gradient before the gates' activations.
  template <class Product>
  static MARVIN_HOST_DEVICE void backward(Cell cell, const LstmCell& self, Span span, const StorageT* factor, In flags,
                                          const Gates* saved, const ComputeT* memory, const StorageT* d_output,
                                          ComputeT* d_memory, StorageT* d_sums) {
    const Product product{self, cell, factor};
    const Index unit = cell.column;
    const bool real = unit < self.units;
    const bool goes_on = real && span.end < self.length;
    Index row = span.end * self.streams + cell.row;
    ComputeT next_flag = goes_on ? flags[row] : 0;
    ComputeT passed_back = goes_on ? d_memory[cell.row * self.units + unit] : 0;
    ComputeT c = real ? memory[row * self.units + unit] : 0;
    Gates d_gates{};
    for (Index t = span.end - 1; t >= span.first; --t) {
      row -= self.streams;
      const Gates gates = real ? saved[row * self.units + unit] : Gates{};
      const ComputeT c_before = real ? memory[row * self.units + unit] : 0;
      const StorageT d_h = real ? d_output[row * self.pitch() + unit] : StorageT{};
      const ComputeT flag = real ? flags[row] : 0;
      const ComputeT d_recalled = t + 1 < self.length ? product.from_gates(d_gates) : 0;
      for (Index channel = kGates * self.units; unit == self.units && channel < self.gate_pitch(); ++channel)
        d_sums[self.gate_at(row, 0, channel)] = StorageT{};
      if (!real) continue;

      const ComputeT squashed = std::tanh(c);
      const ComputeT dh = widen(d_h) + next_flag * d_recalled;
      const ComputeT dc = dh * gates[kOutput] * (1 - squashed * squashed) + passed_back;
      d_gates = {{dc * gates[kCandidate], dc * flag * c_before, dh * squashed, dc * gates[kInput]}};
      MARVIN_UNROLL
      for (int gate = 0; gate < kGates; ++gate) {
        const ComputeT y = gates[gate];
        d_gates[gate] *= gate == kCandidate ? 1 - y * y : y * (1 - y);
        d_sums[self.gate_at(row, gate, unit)] = narrow(d_gates[gate]);
      }
      passed_back = dc * flag * gates[kForget];
      next_flag = flag;
      c = c_before;
    }
    if (real) d_memory[cell.row * self.units + unit] = passed_back;
  }
};

}  // namespace marvin

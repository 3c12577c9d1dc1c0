// The arithmetic of one time step of an LSTM. A thread takes one unit of one stream.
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

  static MARVIN_HOST_DEVICE void forward(Cell cell, const LstmCell& self, Index t, In from_input, In from_past,
                                         In from_static, In flags, Gates* saved, ComputeT* memory, Out recalled,
                                         Out output, const Index* batch, State* carried) {
    const Index row = t * self.streams + cell.row;
    const Index next = row + self.streams;
    const bool is_last = t + 1 == self.length;
    ComputeT h = 0;
    if (cell.column < self.units) {
      Gates gates;
      MARVIN_UNROLL
      for (int gate = 0; gate < kGates; ++gate) {
        const Index channel = gate * self.units + cell.column;
        const ComputeT sum = from_input(row, channel, 0) + from_past(cell.row, channel, 0) +
                             (from_static ? from_static(cell.row, channel, 0) : 0);
        gates[gate] = gate == kCandidate ? std::tanh(sum) : sigmoid(sum);
      }
      const Index at = row * self.units + cell.column;
      const ComputeT c = flags[row] * gates[kForget] * memory[at] + gates[kInput] * gates[kCandidate];
      h = gates[kOutput] * std::tanh(c);
      memory[next * self.units + cell.column] = c;
      if (saved) saved[at] = gates;
      if (is_last) carried[self.slot(*batch + 1, cell)] = {h, c};
    }
    output.put(row, cell.column, 0, h);
    if (!is_last) recalled.put(next, cell.column, 0, flags[next] * h);
  }

  // `d_recalled` and `d_memory` come from step t + 1. `d_sums` gets the gradient before the gates' activations.
  static MARVIN_HOST_DEVICE void backward(Cell cell, const LstmCell& self, Index t, In flags, const Gates* saved,
                                          const ComputeT* memory, In d_output, In d_recalled, ComputeT* d_memory,
                                          Out d_sums) {
    const Index row = t * self.streams + cell.row;
    const Index next = row + self.streams;
    if (cell.column >= self.units) {
      if (cell.column > self.units) return;
      for (Index channel = kGates * self.units; channel % kLanes != 0; ++channel) d_sums.put(row, channel, 0, 0);
      return;
    }
    const bool is_last = t + 1 == self.length;
    const Index at = row * self.units + cell.column;
    const Gates gates = saved[at];
    const ComputeT squashed = std::tanh(memory[next * self.units + cell.column]);
    const ComputeT dh =
        d_output(row, cell.column, 0) + (is_last ? 0 : flags[next] * d_recalled(cell.row, cell.column, 0));
    ComputeT& passed_back = d_memory[cell.row * self.units + cell.column];
    const ComputeT dc = dh * gates[kOutput] * (1 - squashed * squashed) + (is_last ? 0 : passed_back);
    passed_back = dc * flags[row] * gates[kForget];
    const Gates d_gates{{dc * gates[kCandidate], dc * flags[row] * memory[at], dh * squashed, dc * gates[kInput]}};
    MARVIN_UNROLL
    for (int gate = 0; gate < kGates; ++gate) {
      const ComputeT y = gates[gate];
      d_sums.put(row, gate * self.units + cell.column, 0,
                 d_gates[gate] * (gate == kCandidate ? 1 - y * y : y * (1 - y)));
    }
  }
};

}  // namespace marvin

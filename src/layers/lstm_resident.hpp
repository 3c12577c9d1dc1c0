// A small LSTM's whole sequence in one launch, on Hopper. Streams do not depend on each other, so a block takes a few
// of them through all steps, with the recurrent weights in its registers.
#pragma once

#include "../convolution/small.hpp"
#include "lstm_cell.hpp"

namespace marvin::resident {

inline constexpr int kUnits = 128;  // At most.
inline constexpr int kStreams = 4;  // Of a block, at most. It has a thread for each of their units.
inline constexpr int kThreads = kStreams * kUnits;

// The weights are a square for each gate, and a warp keeps 32 rows of one. Every thread must take part in a product.
template <bool kTransposed>
class Product {
 public:
  using Gates = LstmCell::Gates;

  MARVIN_HOST_DEVICE Product([[maybe_unused]] const LstmCell& lstm, Cell /*cell*/,
                             [[maybe_unused]] const StorageT* weights) {
#if MARVIN_HAS_WARPGROUPS
    const auto units = static_cast<int>(lstm.units);
    const auto pitch = static_cast<int>(lstm.pitch());
    const StorageT* square = weights + gate() * units * pitch;
    MARVIN_UNROLL
    for (int i = 0; i < kLines * kParts; ++i) {
      const int row = row_of(i / kParts);
      const int first = first_term(i % kParts);
      uint4& pack = weights_[i / kParts][i % kParts] = {};
      if constexpr (kTransposed) {
        StorageT terms[kLanes];
        MARVIN_EACH_LANE(lane)
        terms[lane] = row < units && first + lane < units ? square[(first + lane) * pitch + row] : StorageT{};
        memcpy(&pack, terms, sizeof pack);
      } else if (row < units && first < units) {
        pack = *reinterpret_cast<const uint4*>(square + row * pitch + first);
      }
    }
#endif
  }

  MARVIN_HOST_DEVICE Gates to_gates(ComputeT recalled) const { return multiplied({{recalled}}); }

  MARVIN_HOST_DEVICE ComputeT from_gates(const Gates& gradients) const {
    const Gates parts = multiplied(gradients);
    return parts[0] + parts[1] + parts[2] + parts[3];
  }

 private:
  static constexpr int kLines = 4;  // The rows that a thread has terms of, eight apart.
  static constexpr int kParts = kUnits / 32;

  // Each square times its gate's vector. Forward, all take the first.
  MARVIN_HOST_DEVICE Gates multiplied(Gates own) const {
#if MARVIN_HAS_WARPGROUPS
    // The spare numbers keep the streams in different banks.
    __shared__ __align__(16) StorageT vectors[LstmCell::kGates][kStreams][kUnits + 32];
    __shared__ float results[LstmCell::kGates][kStreams][kUnits + 8];
    const int stream = threadIdx.x / kUnits;
    const int unit = threadIdx.x % kUnits;
    MARVIN_UNROLL
    for (int g = 0; g < (kTransposed ? LstmCell::kGates : 1); ++g) vectors[g][stream][unit] = narrow(own[g]);
    __syncthreads();

    float sums[kLines / 2][4] = {};
    const StorageT* vector = vectors[kTransposed ? gate() : 0][threadIdx.x / 4 % kStreams];
    MARVIN_UNROLL
    for (int part = 0; part < kParts; ++part) {
      const uint4 terms = *reinterpret_cast<const uint4*>(vector + first_term(part));
      MARVIN_UNROLL
      for (int i = 0; i < kLines / 2; ++i)
        small::add_product(sums[i], weights_[2 * i][part], weights_[2 * i + 1][part], terms);
    }
    const int first_stream = threadIdx.x % 4 * 2;
    MARVIN_UNROLL
    for (int i = 0; i < 2 * kLines; ++i) {
      if (first_stream < kStreams) results[gate()][first_stream + i % 2][row_of(i / 2)] = sums[i / 4][i % 4];
    }
    __syncthreads();

    MARVIN_UNROLL
    for (int g = 0; g < LstmCell::kGates; ++g) own[g] = results[g][stream][unit];
#endif
    return own;
  }

#if MARVIN_HAS_WARPGROUPS
  static __device__ int gate() { return threadIdx.x / kUnits; }
  static __device__ int row_of(int line) { return threadIdx.x % kUnits / 32 * 32 + line * 8 + threadIdx.x % 32 / 4; }
  static __device__ int first_term(int part) { return part * 32 + threadIdx.x % 4 * kLanes; }

  uint4 weights_[kLines][kParts];
#endif
};

#ifdef __CUDACC__
template <class Kernel>
__global__ void __launch_bounds__(MARVIN_HAS_WARPGROUPS ? kThreads : 32, 1)
    run_streams([[maybe_unused]] Index streams, [[maybe_unused]] int per_block,
                [[maybe_unused]] const __grid_constant__ Kernel kernel) {
#if MARVIN_HAS_WARPGROUPS
  const int slot = threadIdx.x / kUnits;
  const Index stream = Index{blockIdx.x} * per_block + slot;
  await_inputs();
  kernel(Cell{stream, slot < per_block && stream < streams ? threadIdx.x % kUnits : INT32_MAX, 0});
#endif
}
#endif

// A launch of `kernel`, a pass of LstmCell with a Product, over all streams. Empty if this GPU or build has none.
template <class Kernel>
std::function<void(const Queue&, const Kernel&)> launcher([[maybe_unused]] const Device& device,
                                                          [[maybe_unused]] const LstmCell& lstm) {
#if defined(__CUDACC__) && (DATATYPE == 0 || DATATYPE == 3)
  if (hopper::is_available(device) && lstm.units <= kUnits && hopper::is_built(run_streams<Kernel>)) {
    const Index streams = lstm.streams;
    const auto per_block =
        static_cast<int>(lesser<Index>(divide_up(streams, device.properties().multiProcessorCount), kStreams));
    return [=](const Queue& queue, const Kernel& kernel) {
      run_streams<<<divide_up(streams, per_block), kThreads, 0, queue.stream>>>(streams, per_block, kernel);
      check_launch();
    };
  }
#endif
  return {};
}

}  // namespace marvin::resident

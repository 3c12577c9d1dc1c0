// What is known to be wrong with a cuDNN: a library that does not suit this build, and engines that must not be used.
#pragma once

#include "cudnn_backend.hpp"
#include "problem.hpp"

namespace marvin::cudnn {

// cuDNN, cuBLAS and NCCL all write 9.8.1 as 90801.
inline std::string version_text(Index number) {
  return text(number / 10000, '.', number / 100 % 100, '.', number % 100);
}

inline Index loaded_version() { return static_cast<Index>(cudnnGetVersion()); }

// A later cuDNN 9 runs what an earlier one built, but not the other way round.
inline void check_library() {
  const std::string loaded = "the loaded cuDNN " + version_text(loaded_version());
  if (loaded_version() / 100 < CUDNN_VERSION / 100) {
    fail(loaded, " is older than the header ", version_text(CUDNN_VERSION),
         " that this was built with: build again with ./compile.sh");
  }
  if (const std::size_t cuda = cudnnGetCudartVersion() / 1000; cuda != CUDART_VERSION / 1000) {
    fail(loaded, " is for CUDA ", cuda, ", but this was built with CUDA ", CUDART_VERSION / 1000,
         ": install nvidia-cudnn-cu", CUDART_VERSION / 1000, " with pip, and build again");
  }
}

// An engine that cuDNN offers for a problem.
struct Offer {
  Index version;
  int architecture;  // 90 for sm_90.
  Unknown unknown;
  Index engine;  // Graphs with a fused epilogue number theirs differently.
  bool fused = false;
  bool volume = false;
  bool tensor_cores = false;
  Element storage = kStorage;
};

// These fail only on some shapes or now and then, so the tuner's sampled check could miss them. The engines and
// versions are those of PyTorch's errata: see its pull requests 167024, 171747, 189207 and 190112.
constexpr bool is_faulty(const Offer& offer) {
  const auto in = [&](Index first, Index fixed) { return offer.version >= first && offer.version < fixed; };
  const auto is = [&](Unknown unknown, Index engine) {
    return !offer.fused && offer.unknown == unknown && offer.engine == engine;
  };
  const bool narrow = offer.storage == Element::Half || offer.storage == Element::BFloat16;
  // Which fused engine holds the same kernel is not published, so there the epilogue becomes a second pass.
  const bool wrong_forward =
      in(90800, 91500) && (is(Unknown::Output, 23) || (narrow && offer.fused && offer.unknown == Unknown::Output));
  const bool wrong_tf32 = in(91002, 91600) && offer.storage == Element::Float && offer.tensor_cores;
  const bool unrepeatable = offer.architecture == 86 && in(92301, 92400) && is(Unknown::Output, 5);
  const bool out_of_bounds = offer.architecture == 120 && offer.version >= 92300 &&
                             (is(Unknown::Output, 58) || is(Unknown::Input, 63) || is(Unknown::Filter, 63));
  return (offer.volume && (wrong_forward || wrong_tf32 || is(Unknown::Input, 23))) || unrepeatable || out_of_bounds;
}

}  // namespace marvin::cudnn

// A batch that every reader narrows anyway is gathered as StorageT.
#pragma once

#include "../layers/data.hpp"

namespace marvin {

inline void narrow_data(Graph& graph) {
  graph.rewrite_each<DataLayer>([](DataLayer& data) {
    for (Value* output : data.out) {
      const auto narrows = [](const Layer* consumer) { return consumer->narrows_input(); };
      if (output && std::all_of(output->consumers.begin(), output->consumers.end(), narrows))
        output->element = kStorage;
    }
  });
}

}  // namespace marvin

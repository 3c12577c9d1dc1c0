// Joining a kernel function to its arguments. Its parameter types say which values it reads and which it writes.
#pragma once

#include <utility>

#include "../graph/graph.hpp"

namespace marvin {

// What a step touches, and the pointers to set once memory is planned.
struct Accesses {
  std::vector<Value*> reads{};
  std::vector<Value*> writes{};
  std::vector<std::pair<void*, Value*>> pointers{};

  void set_pointers() const {
    for (const auto& [pointer, value] : pointers) {
      const char* address = value->address();
      std::memcpy(pointer, static_cast<const void*>(&address), sizeof address);
    }
  }
};

class Binder {
 public:
  Binder(Model& model, const Layer* layer, Accesses& accesses) : model_(model), layer_(layer), accesses_(accesses) {}

  template <class Parameter, class Argument>
  void operator()(Parameter& parameter, const Argument& argument) {
    if constexpr (std::is_convertible_v<Argument, Value*> && !std::is_arithmetic_v<Parameter>) {
      Value* value = argument;
      if (value) bind(parameter, *value);
    } else if constexpr (std::is_same_v<Parameter, Fault>) {
      // Not a dependency: steps may report in any order.
      parameter.id = model_.fault_id(layer_->entry->place() + ": " + argument);
      accesses_.pointers.emplace_back(&parameter.data, model_.faults());
    } else {
      parameter = static_cast<Parameter>(argument);
    }
  }

 private:
  void bind(In& view, Value& value) {
    view = {nullptr, value.strides(), value.element != kStorage};
    bind(view.data, value);
  }

  void bind(Out& view, Value& value) {
    view = {nullptr, value.strides(), value.element != kStorage, value.begun};
    bind(view.data, value);
  }

  void bind(PackIn& view, Value& value) { bind(view.data, packed(value)); }

  void bind(PackOut& view, Value& value) {
    view.adds = value.begun;
    bind(view.data, packed(value));
  }

  template <class T>
  void bind(T*& pointer, Value& value) {
    note(static_cast<void*>(&pointer), value, !std::is_const_v<T>);
  }

  void note(void* pointer, Value& value, bool writes) {
    accesses_.pointers.emplace_back(pointer, &value);
    (writes ? accesses_.writes : accesses_.reads).push_back(&value);
    if (writes) value.begun = value.is_gradient, value.gated = false;
  }

  static Value& packed(Value& value) {
    if (value.is_packed() && value.element == kStorage) return value;
    fail("a kernel takes ", quote(value.name), " in packs, so the layer's wants() must ask for Layout::Packed");
  }

  Model& model_;
  const Layer* layer_;
  Accesses& accesses_;
};

template <std::size_t kPosition, class T>
struct Slot {
  T value{};
};

// Plain data that calls kFunction(place, parameters...), where the place is the loop's Cell, Team or Summed.
template <auto kFunction, class Positions, class... Parameters>
struct Kernel;

template <auto kFunction, std::size_t... kPositions, class... Parameters>
struct Kernel<kFunction, std::index_sequence<kPositions...>, Parameters...> : Slot<kPositions, Parameters>... {
  template <class Place>
  MARVIN_HOST_DEVICE auto operator()(const Place& place) const {
    return kFunction(place, Slot<kPositions, Parameters>::value...);
  }

  template <class... Arguments>
  void bind(Binder binder, const Arguments&... arguments) {
    static_assert(sizeof...(Arguments) == sizeof...(Parameters),
                  "give a kernel an argument for each parameter but its first");
    (binder(Slot<kPositions, Parameters>::value, arguments), ...);
  }
};

template <auto kFunction, class Result, class Place, class... Parameters>
auto kernel_for(Result (*)(Place, Parameters...))
    -> Kernel<kFunction, std::index_sequence_for<Parameters...>, std::remove_cvref_t<Parameters>...>;

template <auto kFunction>
using KernelFor = decltype(kernel_for<kFunction>(kFunction));

}  // namespace marvin

// ElementWise: arithmetic among tensors. Axes of size 1 are broadcast.
#pragma once

#include "../steps/convert.hpp"

namespace marvin {

struct Operation {
  enum class Mode : std::uint8_t { Sum, Equal, Multiply, Min, Max, Subtract, Divide };

  Mode mode = Mode::Sum;
  ComputeT factors[2] = {1, 1};

  // `a` and `b` have been multiplied by their factors.
  MARVIN_HOST_DEVICE ComputeT operator()(ComputeT a, ComputeT b) const {
    switch (mode) {
      case Mode::Equal: return a == b;
      case Mode::Multiply: return a * b;
      case Mode::Min: return b < a || b != b ? b : a;
      case Mode::Max: return b > a || b != b ? b : a;
      case Mode::Subtract: return a - b;
      case Mode::Divide: return a / b;
      default: return a + b;
    }
  }

  // By operand 0 or 1. In a tie the first gets the gradient.
  MARVIN_HOST_DEVICE ComputeT slope(int operand, ComputeT a, ComputeT b) const {
    switch (mode) {
      case Mode::Multiply: return operand == 0 ? b : a;
      case Mode::Min: return (b < a) == (operand == 1);
      case Mode::Max: return (b > a) == (operand == 1);
      case Mode::Subtract: return operand == 0 ? 1 : -1;
      case Mode::Divide: return operand == 0 ? 1 / b : -a / b / b;
      default: return 1;
    }
  }

  bool is_linear() const { return mode == Mode::Sum || mode == Mode::Subtract; }
};

// How the elements of a dense result map to those of its two operands.
struct Broadcast {
  int rank = 0;
  Divisor sizes[kMaxRank];
  Index strides[2][kMaxRank] = {};  // 0 along an axis that is broadcast.

  Broadcast() = default;
  Broadcast(const Shape& result, const Shape& a, const Shape& b) : rank(result.rank()) {
    for (int axis = 0; axis < rank; ++axis) {
      sizes[axis] = result[axis];
      strides[0][axis] = axis < a.rank() && a[axis] > 1 ? a.from(axis + 1).count() : 0;
      strides[1][axis] = axis < b.rank() && b[axis] > 1 ? b.from(axis + 1).count() : 0;
    }
  }

  struct Place {
    Index result = 0;
    Index operands[2] = {0, 0};
    Index item = 0;
  };

  // The `repeat`-th place that element `own` of an operand reaches. With operand -1, place `own` of the result.
  MARVIN_HOST_DEVICE Place place(int operand, Index own, Index repeat) const {
    Place found;
    Index stride = 1;
    for (int axis = rank - 1; axis >= 0; stride *= sizes[axis--]) {
      Index& rest = operand >= 0 && strides[operand][axis] == 0 ? repeat : own;
      const auto [outer, at] = sizes[axis].divide(rest);
      rest = outer;
      found = {found.result + at * stride,
               {found.operands[0] + at * strides[0][axis], found.operands[1] + at * strides[1][axis]},
               at};
    }
    return found;
  }
};

// Two operands, and optionally a tensor of further factors for each item.
struct Binary : Layer {
  struct ItemFactors {
    Index first[2] = {-1, -1};  // Where each operand's start, if it has any.

    MARVIN_HOST_DEVICE ComputeT of(int operand, const In& all, Index item) const {
      return first[operand] < 0 ? 1 : all[first[operand] + item];
    }
  };

  Operation operation;
  ItemFactors item_factors;

  Binary() = default;
  Binary(Operation chosen, ItemFactors starts) : operation(chosen), item_factors(starts) {}

  Layout wants(std::size_t /*i*/) const override { return Layout::Any; }

  void connect(Graph& graph) override {
    in.resize(3);
    const int rank = greater(in[0]->shape.rank(), in[1]->shape.rank());
    const Shape a = in[0]->shape.extended_to(rank);
    const Shape b = in[1]->shape.extended_to(rank);
    Shape shape(rank);
    for (int axis = 0; axis < rank; ++axis) {
      shape[axis] = greater(a[axis], b[axis]);
      if (a[axis] == b[axis] || lesser(a[axis], b[axis]) == 1) continue;
      fail(quote(in[0]->name), " is ", in[0]->shape, " and ", quote(in[1]->name), " is ", in[1]->shape,
           "; each axis must be equal, or 1");
    }
    const bool packed =
        a == b && !in[2] && operation.mode != Operation::Mode::Equal && (in[0]->is_packed() || in[1]->is_packed());
    for (Value*& input : in) input = graph.in_layout(input, packed ? Layout::Packed : Layout::Dense, *this);
    out[0]->set(packed ? Format::packed(shape)
                       : Format::dense(shape, in[0]->element == in[1]->element ? in[0]->element : kStorage));
    widen_field(out[0]->field, in[1]->field);
  }

  static MARVIN_HOST_DEVICE void combine_packs(Cell cell, const Operation& operation, Index channels, PackIn a,
                                               PackIn b, PackOut y) {
    Pack values = a[cell] * operation.factors[0];
    const Pack others = b[cell] * operation.factors[1];
    MARVIN_EACH_LANE(lane) values[lane] = operation(values[lane], others[lane]);
    y.put(cell, trimmed(values, cell.column, channels));
  }

  // The operands are absent where the slope does not depend on them, so that they need not be kept.
  static MARVIN_HOST_DEVICE void pass_packs_back(Cell cell, const Operation& operation, int operand, Index channels,
                                                 PackIn a, PackIn b, PackIn dy, PackOut dx) {
    Pack values = dy[cell] * operation.factors[operand];
    const Pack first = a ? a[cell] : Pack{};
    const Pack second = b ? b[cell] : Pack{};
    MARVIN_EACH_LANE(lane) values[lane] *= operation.slope(operand, first[lane], second[lane]);
    dx.put(cell, trimmed(values, cell.column, channels));
  }

  static MARVIN_HOST_DEVICE void combine(Index i, const Operation& operation, const Broadcast& map,
                                         const ItemFactors& items, In a, In b, In factors, Out y) {
    const auto at = map.place(-1, i, 0);
    y.put(i, operation(a[at.operands[0]] * operation.factors[0] * items.of(0, factors, at.item),
                       b[at.operands[1]] * operation.factors[1] * items.of(1, factors, at.item)));
  }

  static MARVIN_HOST_DEVICE void pass_back(Team team, const Operation& operation, int operand, Index repeats,
                                           const Broadcast& map, const ItemFactors& items, In a, In b, In factors,
                                           In dy, Out dx) {
    ComputeT sum = 0;
    for (Index repeat = team.member; repeat < repeats; repeat += team.size) {
      const auto at = map.place(operand, team.row, repeat);
      const ComputeT slope = operation.slope(operand, a ? a[at.operands[0]] : 0, b ? b[at.operands[1]] : 0);
      sum += dy[at.result] * slope * items.of(operand, factors, at.item);
    }
    sum = team.sum(sum);
    if (team.member == 0) dx.put(team.row, sum * operation.factors[operand]);
  }

  Broadcast broadcast() const { return {out[0]->shape, in[0]->shape, in[1]->shape}; }

  void forward(Steps& steps) override {
    if (out[0]->is_packed())
      return steps.each<combine_packs>(out[0]->packs(), operation, out[0]->shape.channels(), in[0], in[1], out[0]);
    steps.each<combine>({out[0]->shape.count()}, operation, broadcast(), item_factors, in[0], in[1], in[2], out[0]);
  }

  void backward(Steps& steps) override {
    Value* dy = steps.gradient(out[0]);
    Value* a = operation.is_linear() ? nullptr : in[0];
    Value* b = operation.is_linear() ? nullptr : in[1];
    for (int operand = 0; operand < 2 && operation.mode != Operation::Mode::Equal; ++operand) {
      Value* dx = steps.gradient(in[operand]);
      if (!dx) continue;
      const Index repeats = dy->shape.count() / dx->shape.count();
      dy->is_packed() ? steps.each<pass_packs_back>(dy->packs(), operation, operand, dy->shape.channels(), a, b, dy, dx)
                      : steps.teams<pass_back>({dx->shape.count(), repeats}, operation, operand, repeats, broadcast(),
                                               item_factors, a, b, in[2], dy, dx);
    }
  }
};

// More than two operands are a chain of pairs, of which this is the last.
struct ElementWise : Binary {
  using Mode = Operation::Mode;

  std::vector<ComputeT> coefficients;
  bool last_in_is_coeff = false;

  void describe(Attributes& attributes) override {
    attributes.choose("mode", operation.mode,
                      {"ElementWise_SUM", "ElementWise_EQL", "ElementWise_MUL", "ElementWise_MIN", "ElementWise_MAX",
                       "ElementWise_SUB", "ElementWise_DIV"},
                      {.doc = "Applied from left to right. EQL gives 1 where all inputs are equal.",
                       .required = "\"ElementWise_SUM\""});
    attributes.add("coeff", coefficients, {.doc = "SUM and SUB: a factor for each operand."});
    attributes.add("last_in_is_coeff", last_in_is_coeff,
                   {.doc = "SUM and SUB: the last input holds a further factor for each operand and item."});
  }

  void connect(Graph& graph) override {
    std::vector<Value*> operands = in;
    Value* factors = operation.is_linear() && last_in_is_coeff ? operands.back() : nullptr;
    if (factors) operands.pop_back();
    const Index count = std::ssize(operands);
    Index items = 1;
    for (const Value* operand : operands) items = greater(items, operand->shape.items());
    if (!operation.is_linear() || coefficients.empty()) coefficients.assign(count, 1);
    if (std::ssize(coefficients) < count || coefficients.size() > in.size())
      fail("\"coeff\" has ", coefficients.size(), " values for ", count, " operands");
    if (factors && factors->shape.count() != count * items) {
      fail(quote(factors->name), " is ", factors->shape, ", but must hold a factor for each of ", count,
           " operands and ", items, " items");
    }
    if (count == 1) operands.push_back(operands[0]), coefficients = {coefficients[0], 0};

    const Mode mode = operation.mode;
    Value* so_far = operands[0];
    for (Index i = 1;; ++i) {
      operation = {mode, {i == 1 ? coefficients[0] : 1, coefficients[i]}};
      if (factors) item_factors = {{i == 1 ? 0 : -1, i < count ? i * items : -1}};
      in = {so_far, operands[i], factors};
      if (mode == Mode::Equal && i > 1) {
        in[1] = graph.derive(*this, {operands[0], operands[i]}, Binary(operation, {}));
        operation.mode = Mode::Multiply;
      }
      if (i + 1 == std::ssize(operands)) break;
      so_far = graph.derive(*this, in, Binary(operation, item_factors));
    }
    out[0]->field = in[0]->field;
    Binary::connect(graph);
  }
};

inline const Register<ElementWise> kElementWise{
    "ElementWise",
    {.doc = "Combines its inputs number by number. An axis of size 1 is repeated to match the others.",
     .min_inputs = 2,
     .max_inputs = LayerType::kAny}};

}  // namespace marvin

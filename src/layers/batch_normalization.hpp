// BatchNormalization: each channel to mean 0 and variance 1, then a learned scale and shift.
#pragma once

#include "epilogue.hpp"

namespace marvin {

struct BatchNormalization : LayerWithEpilogue {
  enum class Mode : std::uint8_t { PerActivation, Spatial };
  static constexpr int kMean = kAddend + 1;
  static constexpr int kVariance = kMean + 1;

  Mode mode = Mode::PerActivation;
  ComputeT epsilon = static_cast<ComputeT>(1e-5);
  ParameterSettings scale_settings{.filler = ParameterSettings::Filler::Constant, .filler_param = 1};
  ParameterSettings shift_settings{.filler = ParameterSettings::Filler::Constant, .filler_param = 0.001};

  Grid grid{};                // A column for each pack of statistics.
  bool uses_running = false;  // Otherwise the batch's own statistics.
  Value* forms = nullptr;
  Value* masks = nullptr;

  void describe(Attributes& attributes) override {
    attributes.choose("mode", mode, {"PerActivation", "Spatial"},
                      {.doc = "Statistics for each channel and position, or, as is usual, for each channel."});
    attributes.add("epsilon", epsilon, {.doc = "Added to the variance.", .min = 1e-20});
    scale_settings.describe(attributes, "weight");
    shift_settings.describe(attributes, "bias");
  }

  void connect(Graph& graph) override {
    const Shape& input = in[kData]->shape;
    const Shape shape = mode == Mode::Spatial ? Shape{1, input.channels()} : input.with(0, 1);
    const Format format = Format::packed(shape, kCompute);
    const Shape in_file = shape.extended_to(input.rank());
    const ParameterSettings zeros{.filler = ParameterSettings::Filler::Constant};
    const ParameterSettings ones{.filler = ParameterSettings::Filler::Constant, .filler_param = 1};
    in = {in[kData],
          graph.parameter(*this, {"weight", format, scale_settings, in_file}),
          graph.parameter(*this, {"bias", format, shift_settings, in_file}),
          nullptr,
          graph.parameter(*this, {"running_mean", format, zeros, in_file, true}),
          graph.parameter(*this, {"running_var", format, ones, in_file, true})};
    grid = {in[kData]->packs().count() / format.packs().count(), format.packs().count()};
    uses_running = !in[kMean]->needs_gradient && in[kMean]->parameter->is_meaningful() &&
                   in[kVariance]->parameter->is_meaningful();
  }

  // y = x * scale + shift.
  struct Form {
    StoredPack<ComputeT> scale;
    StoredPack<ComputeT> shift;
    StoredPack<ComputeT> mean;
    StoredPack<ComputeT> inverse_deviation;
    uint4 spacer{};  // Neighbouring threads read neighbouring forms, which must not share cache banks.

    static MARVIN_HOST_DEVICE Form of(Pack scale, Pack shift, const Pack& mean, const Pack& variance,
                                      ComputeT epsilon) {
      Pack inverse;
      MARVIN_EACH_LANE(i) {
        inverse[i] = 1 / std::sqrt(variance[i] + epsilon);
        scale[i] *= inverse[i];
        shift[i] -= mean[i] * scale[i];
      }
      using Stored = StoredPack<ComputeT>;
      return {Stored::of(scale), Stored::of(shift), Stored::of(mean), Stored::of(inverse)};
    }
  };

  // dx = dy * Form::scale + x * of_x + constant.
  struct Correction {
    StoredPack<ComputeT> of_x;
    StoredPack<ComputeT> constant;
    uint4 spacer{};
  };

  // A thread takes neighbouring rows of one column, so that it reads that column's form once.
  struct Rows {
    static constexpr int kCount = 2;

    Grid all;

    Grid grid() const { return {divide_up(all.rows, kCount), all.columns}; }
    MARVIN_HOST_DEVICE bool has(Cell cell, int i) const { return cell.row * kCount + i < all.rows; }
    MARVIN_HOST_DEVICE Index pack(Cell cell, int i) const {
      return (cell.row * kCount + (has(cell, i) ? i : 0)) * all.columns + cell.column;
    }
  };

  using TwoSums = Lanes<ComputeT, 2 * kLanes>;

  static MARVIN_HOST_DEVICE void form_of_running(Index column, ComputeT epsilon, const ComputeT* scale,
                                                 const ComputeT* shift, const ComputeT* mean, const ComputeT* variance,
                                                 Form* forms) {
    forms[column] = Form::of(load_pack(scale, column), load_pack(shift, column), load_pack(mean, column),
                             load_pack(variance, column), epsilon);
  }

  // Measured from the first row, so that a large mean does not cancel the variance away.
  static MARVIN_HOST_DEVICE TwoSums moments(Cell cell, PackIn x) {
    const Pack values = x[cell];
    const Pack origin = x[cell.column];
    TwoSums sums;
    MARVIN_EACH_LANE(i) sums[i] = values[i] - origin[i], sums[kLanes + i] = sums[i] * sums[i];
    return sums;
  }

  static MARVIN_HOST_DEVICE void form_of_batch(const Summed<TwoSums>& sum, ComputeT rows, ComputeT epsilon, PackIn x,
                                               const ComputeT* scale, const ComputeT* shift, Form* forms,
                                               ComputeT* batch_mean, ComputeT* batch_variance) {
    Pack mean = x[sum.column];
    Pack variance;
    MARVIN_EACH_LANE(i) {
      const ComputeT offset = sum.total[i] / rows;
      mean[i] += offset;
      variance[i] = greater<ComputeT>(sum.total[kLanes + i] / rows - offset * offset, 0);
    }
    forms[sum.column] = Form::of(load_pack(scale, sum.column), load_pack(shift, sum.column), mean, variance, epsilon);
    if (!batch_mean) return;
    store_pack(batch_mean, sum.column, mean);
    store_pack(batch_variance, sum.column, variance * (rows / greater<ComputeT>(rows - 1, 1)));
  }

  // How backward knows where a fused ReLU passed, without reading the output. After a sum it needs a bit per number.
  enum class Gate : std::uint8_t { None, Recomputed, Masks };

  static MARVIN_HOST_DEVICE bool passes(ComputeT value, Rectifier rectifier) {
    return value > 0 && value < (rectifier == Rectifier::ReLU6 ? 6 : static_cast<ComputeT>(INFINITY));
  }

  static MARVIN_HOST_DEVICE void normalise(Cell cell, Rows rows, const Form* forms, PackIn x, PackIn addend,
                                           Rectifier rectifier, PackOut y, std::uint8_t* masks) {
    StoredPack<StorageT> inputs[Rows::kCount];
    StoredPack<StorageT> addends[Rows::kCount] = {};
    MARVIN_UNROLL
    for (int row = 0; row < Rows::kCount; ++row) {
      inputs[row] = x.stored(rows.pack(cell, row));
      if (addend) addends[row] = addend.stored(rows.pack(cell, row));
    }
    const Pack scale = forms[cell.column].scale.unpacked();
    const Pack shift = forms[cell.column].shift.unpacked();
    MARVIN_UNROLL
    for (int row = 0; row < Rows::kCount; ++row) {
      Pack values = inputs[row].unpacked();
      const Pack added = addends[row].unpacked();
      unsigned mask = 0;
      MARVIN_EACH_LANE(i) {
        values[i] = values[i] * scale[i] + shift[i] + added[i];
        mask |= static_cast<unsigned>(passes(values[i], rectifier)) << i;
      }
      values = rectified(values, rectifier);
      if (!rows.has(cell, row)) return;
      y.put(rows.pack(cell, row), values);
      if (masks) masks[rows.pack(cell, row)] = static_cast<std::uint8_t>(mask);
    }
  }

  template <Gate kGate>
  static MARVIN_HOST_DEVICE Pack gated(Pack gradient, const Pack& x, const Form& form, Rectifier rectifier,
                                       unsigned mask) {
    if constexpr (kGate == Gate::Masks) MARVIN_EACH_LANE(i) gradient[i] = mask >> i & 1 ? gradient[i] : 0;
    if constexpr (kGate == Gate::Recomputed) {
      const Pack scale = form.scale.unpacked();
      const Pack shift = form.shift.unpacked();
      MARVIN_EACH_LANE(i) gradient[i] = passes(x[i] * scale[i] + shift[i], rectifier) ? gradient[i] : 0;
    }
    return gradient;
  }

  template <Gate kGate>
  static MARVIN_HOST_DEVICE TwoSums gradient_moments(Cell cell, const Form* forms, PackIn x, PackIn dy,
                                                     Rectifier rectifier, const std::uint8_t* masks) {
    const Pack values = x[cell];
    const Pack g =
        gated<kGate>(dy[cell], values, forms[cell.column], rectifier, kGate == Gate::Masks ? masks[cell] : 0);
    const Pack mean = forms[cell.column].mean.unpacked();
    TwoSums sums;
    MARVIN_EACH_LANE(i) sums[i] = g[i], sums[kLanes + i] = g[i] * (values[i] - mean[i]);
    return sums;
  }

  // `share` is one over the rows, or 0 where the statistics do not depend on the batch.
  static MARVIN_HOST_DEVICE void correction_of(const Summed<TwoSums>& sum, ComputeT share, const Form* forms,
                                               Correction* corrections, ComputeT* scale_gradient,
                                               ComputeT* shift_gradient) {
    const Form& form = forms[sum.column];
    const Pack scale = form.scale.unpacked();
    const Pack mean = form.mean.unpacked();
    const Pack inverse = form.inverse_deviation.unpacked();
    Pack of_scale;
    Pack of_shift;
    Pack of_x;
    Pack constant;
    MARVIN_EACH_LANE(i) {
      of_shift[i] = sum.total[i];
      of_scale[i] = sum.total[kLanes + i] * inverse[i];
      of_x[i] = -scale[i] * of_scale[i] * inverse[i] * share;
      constant[i] = -scale[i] * of_shift[i] * share - of_x[i] * mean[i];
    }
    corrections[sum.column] = {StoredPack<ComputeT>::of(of_x), StoredPack<ComputeT>::of(constant)};
    if (scale_gradient)
      store_pack(scale_gradient, sum.column, of_scale), store_pack(shift_gradient, sum.column, of_shift);
  }

  template <Gate kGate>
  static MARVIN_HOST_DEVICE void pass_back(Cell cell, Rows rows, const Form* forms, const Correction* corrections,
                                           PackIn x, PackIn dy, Rectifier rectifier, const std::uint8_t* masks,
                                           PackOut dx, PackOut addend_gradient) {
    StoredPack<StorageT> inputs[Rows::kCount];
    Pack gradients[Rows::kCount];
    MARVIN_UNROLL
    for (int row = 0; row < Rows::kCount; ++row) {
      const Index pack = rows.pack(cell, row);
      inputs[row] = x.stored(pack);
      gradients[row] = gated<kGate>(dy[pack], inputs[row].unpacked(), forms[cell.column], rectifier,
                                    kGate == Gate::Masks ? masks[pack] : 0);
    }
    const Pack scale = forms[cell.column].scale.unpacked();
    const Pack of_x = corrections[cell.column].of_x.unpacked();
    const Pack constant = corrections[cell.column].constant.unpacked();
    MARVIN_UNROLL
    for (int row = 0; row < Rows::kCount; ++row) {
      Pack values = inputs[row].unpacked();
      MARVIN_EACH_LANE(i) values[i] = gradients[row][i] * scale[i] + values[i] * of_x[i] + constant[i];
      if (!rows.has(cell, row)) return;
      if (dx) dx.put(rows.pack(cell, row), values);
      if (addend_gradient) addend_gradient.put(rows.pack(cell, row), gradients[row]);
    }
  }

  void forward(Steps& steps) override {
    forms = steps.scratch(Format::array<Form>(grid.columns));
    if (uses_running) {
      steps.each<form_of_running>({grid.columns}, epsilon, in[kWeight], in[kBias], in[kMean], in[kVariance], forms);
    } else {
      if (!in[kMean]->needs_gradient) {
        steps.graph.model.notice_once(
            "The weights hold no running statistics, so BatchNormalization uses each batch's own: "
            "an item's result depends on the rest of its batch.");
      }
      steps.sums<4>(grid, steps.bind<moments>(in[kData]),
                    steps.bind<form_of_batch>(grid.rows, epsilon, in[kData], in[kWeight], in[kBias], forms,
                                              steps.gradient(in[kMean]), steps.gradient(in[kVariance])));
    }
    if (rectifier != Rectifier::None && in[kAddend] && out[0]->needs_gradient)
      masks = steps.scratch(Format::array<std::uint8_t>(grid.count()));
    steps.each<normalise>(Rows{grid}.grid(), Rows{grid}, forms, in[kData], in[kAddend], rectifier, out[0], masks);
  }

  // A choice of gate at run time would keep the loads from overlapping.
  void backward(Steps& steps) override {
    if (rectifier == Rectifier::None) return backward_with<Gate::None>(steps);
    masks ? backward_with<Gate::Masks>(steps) : backward_with<Gate::Recomputed>(steps);
  }

  template <Gate kGate>
  void backward_with(Steps& steps) {
    Value* dy = steps.gradient(out[0]);
    Value* corrections = steps.scratch(Format::array<Correction>(grid.columns));
    steps.sums<2>(grid, steps.bind<gradient_moments<kGate>>(forms, in[kData], dy, rectifier, masks),
                  steps.bind<correction_of>(uses_running ? 0 : 1 / static_cast<double>(grid.rows), forms, corrections,
                                            steps.gradient(in[kWeight]), steps.gradient(in[kBias])));
    steps.each<pass_back<kGate>>(Rows{grid}.grid(), Rows{grid}, forms, corrections, in[kData], dy, rectifier, masks,
                                 steps.gradient(in[kData]), steps.gradient(in[kAddend]));
  }
};

inline const Register<BatchNormalization> kBatchNormalization{
    "BatchNormalization",
    {.doc = "Normalises by the batch's statistics in training, and by their running averages (momentum 0.1) in testing "
            "or when "
            "frozen. Weights that lack `running_mean` and `running_var` always use the batch's."}};

}  // namespace marvin

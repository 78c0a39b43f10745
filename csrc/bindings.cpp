// The Python module. It checks every shape, so that no argument can make the kernels leave their arrays.
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <limits>

#include "arguments.h"
#include "cpu/instruction_sets.h"
#include "cpu/normalization.h"
#include "cpu/pairs.h"
#include "cpu/products.h"
#include "cpu/reductions.h"
#include "cpu/table.h"

using namespace nanobind::literals;

namespace mink {
namespace {

// pip does not rebuild after an edit here. Raise this, and its twin in backends/cpu.py, when a signature changes.
constexpr int kInterface = 8;

template <class T>
using StridedWeights = nb::ndarray<const T, nb::ndim<3>, nb::device::cpu>;

void bind_table(nb::module_& module) {
  nb::class_<Table>(module, "Table")
      .def(
          "__init__",
          [](Table* self, const Array<const int32_t, 2>& rows, const Array<int64_t, 1>& index,
             const Array<int64_t, 1>& inverse, int threads) {
            const auto view = matrix(rows);
            require(view.columns >= 2 && view.columns <= kMaxColumns, "rows need 2 to 8 columns");
            require(view.rows < std::numeric_limits<int32_t>::max(), "a table holds fewer than 2^31 - 1 rows");
            require_shape("index", index, {view.rows});
            require_shape("inverse", inverse, {view.rows});
            new (self) Table(view, index.data(), inverse.data(), threads);
          },
          "rows"_a.noconvert(), "index"_a.noconvert(), "inverse"_a.noconvert(), "threads"_a, WithoutGil())
      .def("__len__", &Table::size)
      .def(
          "lookup",
          [](const Table& table, const Array<const int32_t, 2>& queries, const Array<int64_t, 1>& numbers, int threads) {
            require_shape("queries", queries, {static_cast<int64_t>(numbers.size()), table.columns()});
            table.lookup(matrix(queries), numbers.data(), threads);
          },
          "queries"_a.noconvert(), "numbers"_a.noconvert(), "threads"_a, WithoutGil());
}

void bind_pairs(nb::module_& module) {
  nb::class_<Pairs>(module, "Pairs")
      .def(
          "__init__",
          [](Pairs* self, const Table& source, const Table& target, const Array<const int64_t, 2>& offsets, int threads) {
            const auto view = matrix(offsets);
            require(source.columns() == target.columns(), "source and target differ in dimension");
            require_shape("offsets", offsets, {view.rows, source.columns() - 1});
            require(std::count(view.data, view.data + view.size(), std::numeric_limits<int64_t>::min()) == 0,
                    "an offset has no opposite in int64");
            new (self) Pairs(source, target, view, threads);
          },
          "source"_a, "target"_a, "offsets"_a.noconvert(), "threads"_a, WithoutGil())
      .def("transposed", &Pairs::transposed, "threads"_a, WithoutGil())
      .def("counts",
           [](const Pairs& pairs) {
             std::vector<int64_t> counts;
             for (int64_t k = 0; k < pairs.offsets(); ++k) counts.push_back(pairs.at(k).size());
             return counts;
           })
      .def(
          "copy_to",
          [](const Pairs& pairs, const Array<int64_t, 1>& sources, const Array<int64_t, 1>& targets) {
            require_shape("sources", sources, {pairs.size()});
            require_shape("targets", targets, {pairs.size()});
            for (int64_t k = 0, at = 0; k < pairs.offsets(); ++k) {
              for (const Pair pair : pairs.at(k)) {
                sources(at) = pair.source;
                targets(at++) = pair.target;
              }
            }
          },
          "sources"_a.noconvert(), "targets"_a.noconvert(), WithoutGil());
}

template <class T>
void bind_convolve(nb::module_& module) {
  module.def(
      "convolve",
      [](const Pairs& pairs, const std::vector<Array<const Sum<T>, 2>>& input, const StridedWeights<T>& weights,
         const std::optional<Array<const Sum<T>, 1>>& scale, const std::optional<Array<const Sum<T>, 1>>& shift,
         const std::optional<Array<const T, 2>>& residual, bool relu, const Array<T, 2>& output,
         const Machine& machine, const std::optional<Array<const Sum<T>, 1>>& residual_scale) {
        std::vector<Matrix<const Sum<T>>> parts;
        int64_t in = 0, out = output.shape(1);
        for (const auto& part : input) {
          require_shape("input", part, {pairs.source_rows()});
          parts.push_back(matrix(part));
          in += part.shape(1) * kPerLane<T>;
        }
        require_shape("weights", weights, {pairs.offsets(), in, out});
        require_shape("output", output, {pairs.target_rows()});
        const Epilogue<T> epilogue{checked_data("scale", scale, {out}), checked_data("shift", shift, {out}),
                                   checked_data("residual", residual, {pairs.target_rows(), out}), relu,
                                   checked_data("residual_scale", residual_scale, {out})};
        const Weights<T> view{weights.data(), weights.stride(0), weights.stride(1), weights.stride(2)};
        convolve<T>(pairs, parts, view, epilogue, matrix(output), machine);
      },
      "pairs"_a, "input"_a.noconvert(), "weights"_a.noconvert(), "scale"_a.noconvert().none(),
      "shift"_a.noconvert().none(), "residual"_a.noconvert().none(), "relu"_a, "output"_a.noconvert(), "machine"_a,
      "residual_scale"_a.noconvert().none() = nb::none(), WithoutGil());
}

template <class T>
void bind_weight_gradient(nb::module_& module) {
  module.def(
      "weight_gradient",
      [](const Pairs& pairs, const Array<const T, 2>& input, const Array<const T, 2>& gradient,
         const Array<Sum<T>, 3>& result, const Machine& machine) {
        const int64_t in = input.shape(1), out = gradient.shape(1);
        require_shape("input", input, {pairs.source_rows()});
        require_shape("gradient", gradient, {pairs.target_rows()});
        require_shape("result", result, {pairs.offsets(), in, out});
        weight_gradient(pairs, matrix(input), matrix(gradient), result.data(), machine);
      },
      "pairs"_a, "input"_a.noconvert(), "gradient"_a.noconvert(), "result"_a.noconvert(), "machine"_a, WithoutGil());
}

template <class T>
void bind_normalization(nb::module_& module) {
  using Channels = Array<const Sum<T>, 1>;
  using NewChannels = Array<Sum<T>, 1>;
  using Rows = Array<const T, 2>;
  const auto require_channels = [](const Rows& input, const auto&... arrays) {
    (require_shape("an array of channels", arrays, {matrix(input).columns}), ...);
  };
  const auto require_rows = [](const Rows& input, const auto&... arrays) {
    (require_shape("an array of rows", arrays, {matrix(input).rows, matrix(input).columns}), ...);
  };
  module.def(
      "channel_moments",
      [=](const Rows& input, const NewChannels& mean, const NewChannels& variance, const Machine& machine) {
        require(input.shape(0) > 0, "no rows have no moments");
        require_channels(input, mean, variance);
        channel_moments(matrix(input), mean.data(), variance.data(), machine);
      },
      "input"_a.noconvert(), "mean"_a.noconvert(), "variance"_a.noconvert(), "machine"_a, WithoutGil());
  module.def(
      "normalize",
      [=](const Rows& input, const Channels& mean, const Channels& scale, const Channels& shift,
          const std::optional<Rows>& residual, bool relu, const Array<T, 2>& output, const Machine& machine) {
        require_channels(input, mean, scale, shift);
        require_rows(input, output, residual.value_or(input));
        const Epilogue<T> epilogue{scale.data(), shift.data(), residual ? residual->data() : nullptr, relu};
        normalize(matrix(input), mean.data(), epilogue, matrix(output), machine);
      },
      "input"_a.noconvert(), "mean"_a.noconvert(), "scale"_a.noconvert(), "shift"_a.noconvert(),
      "residual"_a.noconvert().none(), "relu"_a, "output"_a.noconvert(), "machine"_a, WithoutGil());
  module.def(
      "normalize_gradients",
      [=](const Rows& input, const Channels& mean, const Channels& inverse_std, const Channels& weight,
          const Rows& gradient, const std::optional<Rows>& output, const std::optional<Channels>& bias,
          const std::optional<Array<T, 2>>& for_residual, const Array<T, 2>& for_input, const NewChannels& for_weight,
          const NewChannels& for_bias, const Machine& machine) {
        require_channels(input, mean, inverse_std, weight, for_weight, for_bias);
        require_rows(input, gradient, for_input);
        const int64_t rows = input.shape(0), channels = input.shape(1);
        const ReluMask<T> mask{checked_data("output", output, {rows, channels}), checked_data("bias", bias, {channels})};
        const NormGradients<T> gradients{for_input.data(), for_weight.data(), for_bias.data(),
                                         checked_data("for_residual", for_residual, {rows, channels})};
        normalize_gradients(matrix(input), mean.data(), inverse_std.data(), weight.data(), gradient.data(), mask,
                            gradients, machine);
      },
      "input"_a.noconvert(), "mean"_a.noconvert(), "inverse_std"_a.noconvert(), "weight"_a.noconvert(),
      "gradient"_a.noconvert(), "output"_a.noconvert().none(), "bias"_a.noconvert().none(),
      "for_residual"_a.noconvert().none(), "for_input"_a.noconvert(), "for_weight"_a.noconvert(),
      "for_bias"_a.noconvert(), "machine"_a, WithoutGil());
}

using Indices = Array<const int64_t, 1>;

// Only the entries that some group holds are read, so only those need to name a row.
const int64_t* checked_rows(const Indices& starts, const Indices& rows, int64_t limit) {
  const int64_t first = starts(0), end = starts(starts.size() - 1);
  require(first >= 0 && end <= static_cast<int64_t>(rows.size()), "the groups reach past their entries");
  const auto is_row = [=](int64_t row) { return row >= 0 && row < limit; };
  require(std::all_of(rows.data() + first, rows.data() + end, is_row), "an entry names a row that does not exist");
  return rows.data();
}

Groups checked_groups(const Indices& starts, const Indices& rows, int64_t limit) {
  require(starts.size() > 0 && std::is_sorted(starts.data(), starts.data() + starts.size()), "starts must ascend");
  return {starts.data(), checked_rows(starts, rows, limit), static_cast<int64_t>(starts.size()) - 1};
}

template <class T>
void bind_reductions(nb::module_& module) {
  module.def(
      "sum_groups",
      [](const Indices& starts, const Indices& rows, const Array<const T, 2>& values,
         const std::optional<Indices>& factor_rows, const std::optional<Array<const T, 2>>& factors,
         const Array<T, 2>& output, const Machine& machine) {
        const Groups groups = checked_groups(starts, rows, values.shape(0));
        require_shape("output", output, {groups.count, matrix(values).columns});
        Factors<T> checked{};
        if (factors) {
          require(factor_rows.has_value(), "factors need factor_rows");
          require(factors->shape(1) == 1 || factors->shape(1) == values.shape(1), "factors need 1 or C columns");
          checked = {checked_rows(starts, *factor_rows, factors->shape(0)), matrix(*factors)};
        }
        sum_groups(groups, matrix(values), checked, matrix(output), machine);
      },
      "starts"_a.noconvert(), "rows"_a.noconvert(), "values"_a.noconvert(), "factor_rows"_a.noconvert().none(),
      "factors"_a.noconvert().none(), "output"_a.noconvert(), "machine"_a, WithoutGil());
  module.def(
      "max_groups",
      [](const Indices& starts, const Indices& rows, const Array<const T, 2>& values, const Array<T, 2>& maxima,
         const Array<int64_t, 2>& winners, const Machine& machine) {
        const Groups groups = checked_groups(starts, rows, values.shape(0));
        require_shape("maxima", maxima, {groups.count, matrix(values).columns});
        require_shape("winners", winners, {groups.count, matrix(values).columns});
        max_groups(groups, matrix(values), matrix(maxima), matrix(winners), machine);
      },
      "starts"_a.noconvert(), "rows"_a.noconvert(), "values"_a.noconvert(), "maxima"_a.noconvert(),
      "winners"_a.noconvert(), "machine"_a, WithoutGil());
}

}  // namespace
}  // namespace mink

NB_MODULE(_mink_native, module) {
  using namespace mink;
  // Tensors that are still alive when the interpreter ends are no fault.
  nb::set_leak_warnings(false);
  module.attr("INTERFACE") = kInterface;
  nb::class_<Machine>(module, "Machine").def(nb::init<std::string, int>(), "instruction_set"_a, "threads"_a);
  module.def("supported_instruction_sets", &supported_instruction_sets);
  module.def("multiplies_bfloat16", &multiplies_bfloat16, "instruction_set"_a);
  module.def("multiplies_bytes", &multiplies_bytes, "instruction_set"_a);
  module.def("spin_multiply_adds", &spin_multiply_adds, "rounds"_a, "machine"_a, WithoutGil());
  bind_table(module);
  bind_pairs(module);
  bind_convolve<float>(module);
  bind_convolve<double>(module);
  bind_convolve<Bfloat16>(module);
  bind_convolve<Byte>(module);
  bind_weight_gradient<float>(module);
  bind_weight_gradient<double>(module);
  bind_weight_gradient<Bfloat16>(module);
  bind_normalization<Bfloat16>(module);
  bind_normalization<float>(module);
  bind_normalization<double>(module);
  bind_reductions<float>(module);
  bind_reductions<double>(module);
  bind_data(module.def_submodule("data"));
}

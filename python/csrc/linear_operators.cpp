// The private operators under the dense and grouped products. narrowcast/_core/ops.py has their fake kernels.
#include <torch/csrc/stable/library.h>

#include <optional>
#include <string>
#include <vector>

#include "narrowcast/narrowcast.hpp"
#include "python/csrc/factor_arguments.hpp"
#include "python/csrc/product.hpp"
#include "python/csrc/swiglu.hpp"
#include "python/csrc/tuning.hpp"

namespace narrowcast::python {
namespace {

// `epilogue` holds the output's DType and the Activation in four bits each, and then a bit each for
// fast_accum and batch_invariant.
#define NC_PRODUCT_SCHEMA                                                                             \
  NC_FACTOR_SCHEMA("a")                                                                               \
  NC_FACTOR_SCHEMA("w")                                                                               \
  NC_FACTOR_SCHEMA("up")                                                                              \
  "int epilogue, Tensor? bias, Tensor? bias_up, Tensor? out_scale, Tensor? out_offset, float scale, " \
  "float scale_up, float out_scale_value, float out_offset_value"

struct OptionArguments {
  int64_t epilogue;
  Maybe bias;
  Maybe bias_up;
  Maybe out_scale;
  Maybe out_offset;
  double scale;
  double scale_up;
  double out_scale_value;
  double out_offset_value;
  double alpha = 1;
  Number limit{};
  double up_offset = 0;

  LinearOptions options(Call& call) const {
    return {.bias = call.bias("bias", bias),
            .activation = static_cast<Activation>(epilogue >> 4 & 0xF),
            .scale = static_cast<float>(scale),
            .fast_accum = (epilogue >> 8 & 1) != 0,
            .bias_up = call.bias("bias_up", bias_up),
            .scale_up = static_cast<float>(scale_up),
            .out_scale = call.laid_out("out_scale", out_scale, {}),
            .out_offset = call.laid_out("out_offset", out_offset, {}),
            .out_scale_value = static_cast<float>(out_scale_value),
            .out_offset_value = static_cast<float>(out_offset_value),
            .plan = forced_plan,
            .swiglu = swiglu_of(alpha, limit, up_offset),
            .batch_invariant = (epilogue >> 9 & 1) != 0};
  }
};

#define NC_SEGMENTS_SCHEMA "Tensor starts, Tensor counts, Tensor? sources, float fill, "

struct SegmentArguments {
  const Tensor& starts;
  const Tensor& counts;
  Maybe sources;
  double fill;

  SegmentsView view(Call& call) const {
    return {.starts = call.laid_out("segments.starts", starts, {}),
            .counts = call.laid_out("segments.counts", counts, {}),
            .sources = call.laid_out("segments.sources", sources, {}),
            .fill = static_cast<float>(fill)};
  }
};

class Product {
 public:
  Product(const FactorArguments& a, const FactorArguments& w, const FactorArguments& up,
          const OptionArguments& options, const std::optional<SegmentArguments>& segments = {})
      : call_(a.tensor()),
        operands_{a.factor(call_, api::kActivationNames, Use::input),
                  w.factor(call_, up.data ? api::kGateNames : api::kWeightNames, Use::any_weight)},
        options_(options.options(call_)),
        out_dtype_(static_cast<DType>(options.epilogue & 0xF)) {
    if (up.data) operands_.up = up.factor(call_, api::kUpNames, Use::any_weight);
    if (segments) operands_.segments = segments->view(call_);
  }

  Tensor allocate_and_run() {
    if (out_dtype_ == DType::none || name(out_dtype_).empty()) refuse("out_dtype is no type");
    const auto& [a, w, up, segments] = operands_;
    const Dims shape = segments ? grouped_linear_shape(a, w, *segments) : linear_shape(a, w);
    const Tensor out = call_.allocate({out_dtype_, shape, contiguous_strides(shape)});
    run(out);
    return out;
  }

  void run(const Tensor& out) { multiply(call_, operands_, call_.output_rows("out", out), options_); }

  // Lines: the device's name, the types, and then each plan.
  std::string survey(const Tensor& out) {
    const LinearSurvey result = python::survey(call_, operands_, call_.output_rows("out", out), options_);
    std::string lines = result.key.device + "\n" + result.key.types;
    for (const LinearPlan& plan : result.plans) lines.append("\n").append(name(plan));
    return lines;
  }

 private:
  Call call_;
  Operands operands_;
  LinearOptions options_;
  DType out_dtype_;
};

// The packs stand for the members of FactorArguments and OptionArguments.
template <class... Parts>
struct WithFactors {
  template <class... Options>
  struct Operators {
    static Tensor allocating(Parts... a, Parts... w, Parts... up, Options... options) {
      return Product({a...}, {w...}, {up...}, {options...}).allocate_and_run();
    }

    static void mutating(const Tensor& out, Parts... a, Parts... w, Parts... up, Options... options) {
      Product({a...}, {w...}, {up...}, {options...}).run(out);
    }

    static std::string survey(const Tensor& out, Parts... a, Parts... w, Parts... up, Options... options) {
      return Product({a...}, {w...}, {up...}, {options...}).survey(out);
    }

    static Tensor grouped(const Tensor& starts, const Tensor& counts, Maybe sources, double fill, Parts... a,
                          Parts... w, Parts... up, Options... options) {
      return Product({a...}, {w...}, {up...}, {options...}, {{starts, counts, sources, fill}})
          .allocate_and_run();
    }

    static void grouped_mutating(const Tensor& out, const Tensor& starts, const Tensor& counts, Maybe sources,
                                 double fill, Parts... a, Parts... w, Parts... up, Options... options) {
      Product({a...}, {w...}, {up...}, {options...}, {{starts, counts, sources, fill}}).run(out);
    }

    static std::string grouped_survey(const Tensor& out, const Tensor& starts, const Tensor& counts,
                                      Maybe sources, double fill, Parts... a, Parts... w, Parts... up,
                                      Options... options) {
      return Product({a...}, {w...}, {up...}, {options...}, {{starts, counts, sources, fill}}).survey(out);
    }
  };
};

template <class... More>
using LinearWith = WithFactorParts<WithFactors>::Operators<int64_t, Maybe, Maybe, Maybe, Maybe, double,
                                                           double, double, double, More...>;
using Linear = LinearWith<>;
using SwiGluLinear = LinearWith<double, Number, double>;

// The usual call, in a quarter of the arguments.
Tensor linear_plain(Maybe a, Maybe a_scale, int64_t a_scheme, Maybe w, Maybe w_scale, int64_t w_scheme,
                    int64_t epilogue, Maybe bias) {
  const MaybeTensor none;
  return Product({a, a_scale, a_scheme, false, none, none, none},
                 {w, w_scale, w_scheme, false, none, none, none}, {none, none, 0, false, none, none, none},
                 {epilogue, bias, none, none, none, 1, 1, 1, 0})
      .allocate_and_run();
}

Tensor prepack_operator(const Tensor& data, const Tensor& scale, int64_t scheme, bool odd, Maybe zero_point,
                        Maybe global_scale, Maybe offset) {
  Call call(data);
  PrepackedView view;
  return prepacked_copy(
      call, QuantizedArguments{data, scale, scheme, odd, zero_point, global_scale, offset}.view(call), view);
}

template <bool Stacked>
std::vector<Tensor> unpack_operator(const Tensor& bytes, const Tensor& shape_tensor, int64_t scheme) {
  Call call(bytes);
  std::vector<Tensor> parts;
  unpacked_copy(call, prepacked_view(call, bytes, shape_tensor, scheme), Stacked, parts);
  return parts;
}

void register_kernels(torch::stable::detail::StableLibrary& library) {
  library.impl("prepack", TORCH_BOX(&prepack_operator));
  library.impl("unpack", TORCH_BOX(&unpack_operator<false>));
  library.impl("unpack_stacked", TORCH_BOX(&unpack_operator<true>));
  library.impl("linear", TORCH_BOX(&Linear::allocating));
  library.impl("linear_plain", TORCH_BOX(&linear_plain));
  library.impl("linear_out", TORCH_BOX(&Linear::mutating));
  library.impl("swiglu_linear", TORCH_BOX(&SwiGluLinear::allocating));
  library.impl("swiglu_linear_out", TORCH_BOX(&SwiGluLinear::mutating));
  library.impl("linear_survey", TORCH_BOX(&Linear::survey));
  library.impl("grouped_linear", TORCH_BOX(&SwiGluLinear::grouped));
  library.impl("grouped_linear_out", TORCH_BOX(&SwiGluLinear::grouped_mutating));
  library.impl("grouped_linear_survey", TORCH_BOX(&Linear::grouped_survey));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(narrowcast, library) {
  library.def("prepack(" NC_QUANTIZED_SCHEMA ") -> Tensor");
  library.def("unpack(Tensor bytes, Tensor outline, int scheme) -> Tensor[]");
  library.def("unpack_stacked(Tensor bytes, Tensor shape_tensor, int scheme) -> Tensor[]");
  library.def("linear(" NC_PRODUCT_SCHEMA ") -> Tensor");
  library.def(
      "linear_plain(Tensor? a, Tensor? a_scale, int a_scheme, Tensor? w, Tensor? w_scale, int w_scheme, "
      "int epilogue, Tensor? bias) -> Tensor");
  library.def("linear_out(Tensor(a!) out, " NC_PRODUCT_SCHEMA ") -> ()");
  library.def("swiglu_linear(" NC_PRODUCT_SCHEMA NC_SWIGLU_SCHEMA ") -> Tensor");
  library.def("swiglu_linear_out(Tensor(a!) out, " NC_PRODUCT_SCHEMA NC_SWIGLU_SCHEMA ") -> ()");
  library.def("linear_survey(Tensor out, " NC_PRODUCT_SCHEMA ") -> str");
  library.def("grouped_linear(" NC_SEGMENTS_SCHEMA NC_PRODUCT_SCHEMA NC_SWIGLU_SCHEMA ") -> Tensor");
  library.def("grouped_linear_out(Tensor(a!) out, " NC_SEGMENTS_SCHEMA NC_PRODUCT_SCHEMA NC_SWIGLU_SCHEMA
              ") -> ()");
  library.def("grouped_linear_survey(Tensor out, " NC_SEGMENTS_SCHEMA NC_PRODUCT_SCHEMA ") -> str");
}

STABLE_TORCH_LIBRARY_IMPL(narrowcast, CPU, library) { register_kernels(library); }
STABLE_TORCH_LIBRARY_IMPL(narrowcast, CUDA, library) { register_kernels(library); }

}  // namespace narrowcast::python

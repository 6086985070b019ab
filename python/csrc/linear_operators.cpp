// The private operators under the dense and grouped products. narrowcast/_core/ops.py has their fake kernels.
#include <torch/csrc/stable/library.h>

#include <optional>
#include <string>
#include <vector>

#include "api/geometry.hpp"
#include "narrowcast/narrowcast.hpp"
#include "python/csrc/factor_arguments.hpp"
#include "python/csrc/library.hpp"
#include "python/csrc/swiglu.hpp"
#include "python/csrc/tuning.hpp"

namespace narrowcast::python {
namespace {

// From here on a product's time hides the cost of prepacking its weight.
constexpr int64_t kRowsToPrepackFor = 129;

// `epilogue` holds the output's DType, the Activation and fast_accum, in four bits each.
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
            .swiglu = swiglu_of(alpha, limit, up_offset)};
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
        a_(a.factor(call_, api::kActivationNames, Use::input)),
        w_(w.factor(call_, up.data ? api::kGateNames : api::kWeightNames, weight_use())),
        options_(options.options(call_)),
        out_dtype_(static_cast<DType>(options.epilogue & 0xF)) {
    if (up.data) up_ = up.factor(call_, api::kUpNames, weight_use());
    if (segments) segments_ = segments->view(call_);
    if (size_of(a_.view.data.dtype) == 2) prepare_weight_only(a.tensor());
    small_blocks_ = !segments && have_small_blocks(a_, w_);
  }

  Tensor allocate_and_run() {
    if (out_dtype_ == DType::none || name(out_dtype_).empty()) refuse("out_dtype is no type");
    const Dims shape = segments_ ? grouped_linear_shape(a_, w_, *segments_)
                                 : linear_shape(small_blocks_ ? Factor(values_at(nullptr)) : a_, w_);
    const Tensor out = call_.allocate({out_dtype_, shape, contiguous_strides(shape)});
    run(out);
    return out;
  }

  void run(const Tensor& tensor) {
    const TensorView out = call_.output_rows("out", tensor);
    if (!segments_ && !up_ && multiply_by_library(call_, a_, w_, out, options_)) return call_.finish({});
    const auto table = InstalledTable::get();
    Context context = context_for_our_kernels();
    context.tuning = table.get();
    if (segments_) {
      return call_.finish(up_ ? grouped_gated_linear(context, a_, w_, *up_, *segments_, out, options_)
                              : grouped_linear(context, a_, w_, *segments_, out, options_));
    }
    call_.finish(up_ ? gated_linear(context, a_, w_, *up_, out, options_)
                     : linear(context, a_, w_, out, options_));
  }

  // Lines: the device's name, the types, and then each plan.
  std::string survey(const Tensor& out) {
    LinearSurvey result;
    const Factor* up = up_ ? &*up_ : nullptr;
    const TensorView view = call_.output_rows("out", out);
    const Context context = context_for_our_kernels();
    raise_on_error(segments_ ? survey_grouped_linear(context, a_, w_, up, *segments_, view, options_, result)
                             : survey_linear(context, a_, w_, up, view, options_, result));
    std::string lines = result.key.device + "\n" + result.key.types;
    for (const LinearPlan& plan : result.plans) lines.append("\n").append(name(plan));
    return lines;
  }

 private:
  Use weight_use() const { return size_of(a_.view.data.dtype) > 1 ? Use::weight_only : Use::weight; }

  TensorView values_at(void* memory) const {
    return TensorView::contiguous(memory, DType::bf16, a_.view.shape);
  }

  // Our kernels take MX and NVFP4 activations as the bf16 values that they stand for.
  Context context_for_our_kernels() {
    if (small_blocks_) {
      const Tensor values = copies_.emplace_back(
          call_.allocate({DType::bf16, a_.view.shape, contiguous_strides(a_.view.shape)}));
      raise_on_error(dequantize(call_.context(), a_.view, values_at(values.data_ptr())));
      a_ = values_at(values.data_ptr());
      prepare_weight_only(values);
    }
    return call_.context(segments_ ? 0 : fastest_linear_workspace_size(call_.device(), a_, w_));
  }

  // Prepacks plain weights for the time of the call where that pays, and aligns the rows for those kernels.
  // Experts are too large to copy.
  void prepare_weight_only(const Tensor& a) {
    const Dims shape = linear_shape(a_, w_);
    if (api::element_count(shape) == 0 || w_.view.shape.back() == 0) return;
    const int64_t rows = api::element_count(a_.view.shape) / a_.view.shape.back();
    const bool many_rows = (w_.view.shape.rank() > 2 ? shape[shape.rank() - 2] : rows) >= kRowsToPrepackFor;
    const auto alike = [&](const Factor& up) {
      return can_prepack(up) && up.view.shape == w_.view.shape && up.view.scheme == w_.view.scheme;
    };
    if (many_rows && !segments_ && can_prepack(w_) && alike(up_.value_or(w_))) {
      for (Factor* w : {&w_, up_ ? &*up_ : nullptr}) {
        PrepackedView view;
        if (w == nullptr) continue;
        copies_.push_back(prepacked_copy(call_, w->view, view));
        *w = view;
      }
    }
    if (w_.prepacked) a_ = call_.aligned_rows(a, a_.view.data);
  }

  bool can_prepack(const Factor& w) {
    if (w.plain || w.prepacked || api::is_transposed(w.view.data) || !call_.context().device.is_gpu())
      return false;
    DeviceFacts facts;
    raise_on_error(gpu_facts(call_.context().device.index, facts));
    return prepack_helps(facts, w.view.scheme, w.view.offset.dtype);
  }

  Call call_;
  std::vector<Tensor> copies_;
  Factor a_;
  Factor w_;
  std::optional<Factor> up_;
  std::optional<SegmentsView> segments_;
  LinearOptions options_;
  DType out_dtype_;
  bool small_blocks_ = false;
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

// Returns the codes and the scale, and then any zero point, global scale and offset. With `Stacked`, each
// matrix gets its own per-tensor or global scale.
template <bool Stacked>
std::vector<Tensor> unpack_operator(const Tensor& bytes, const Tensor& shape_tensor, int64_t scheme) {
  Call call(bytes);
  const PrepackedView w = prepacked_view(call, bytes, shape_tensor, scheme);
  QuantizedLayout layout = checked_layout(w.shape, w.scheme);
  if (Stacked && w.scheme.block == Block::tensor())
    layout.scale.shape = layout.zero_point.shape = {w.shape[0]};
  if (Stacked) layout.global_scale.shape = {w.shape[0]};
  std::vector<Tensor> parts;
  const QuantizedView out{w.scheme,
                          w.shape,
                          call.allocate(layout.data, parts),
                          call.allocate(layout.scale, parts),
                          call.allocate(layout.zero_point, parts),
                          call.allocate(layout.global_scale, parts),
                          call.allocate({w.offset_dtype, layout.scale.shape, layout.scale.strides}, parts)};
  call.finish(unpack(call.context(), w, out));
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

#include "python/csrc/product.hpp"

#include <torch/csrc/stable/ops.h>

#include <cstdint>
#include <optional>

#include "api/copies.hpp"
#include "api/geometry.hpp"
#include "api/linear_problem.hpp"
#include "api/operand.hpp"
#include "gpu/launch.hpp"
#include "matmul/run.hpp"
#include "python/csrc/errors.hpp"
#include "python/csrc/library.hpp"
#include "python/csrc/prepacked.hpp"
#include "python/csrc/tuning.hpp"

namespace narrowcast::python {
namespace {

// From here on, FP8 tensor cores repay unpacking an FP8 weight.
constexpr uint32_t kTokensToUnpackFor = 256;

bool is_aligned(const TensorView& view) {
  const int64_t run = 16 / size_of(view.dtype);
  bool aligned = reinterpret_cast<uintptr_t>(view.data) % 16 == 0 && !api::is_transposed(view);
  for (int i = 0; i + 1 < view.shape.rank(); ++i)
    aligned &= view.shape[i] == 1 || (view.strides[i] % run == 0 && view.strides[i] >= view.shape.back());
  return aligned;
}

class Product {
 public:
  Product(Call& call, const Operands& operands, const TensorView& out, const LinearOptions& options)
      : call_(call), operands_(operands), out_(out), options_(options) {}

  void run() {
    if (by_library() || (stage() && by_library())) return call_.finish({});
    const auto table = InstalledTable::get();
    Context context = context_for_our_kernels();
    context.tuning = table.get();
    const auto& [a, w, up, segments] = operands_;
    if (segments) {
      return call_.finish(up ? grouped_gated_linear(context, a, w, *up, *segments, out_, options_)
                             : grouped_linear(context, a, w, *segments, out_, options_));
    }
    call_.finish(up ? gated_linear(context, a, w, *up, out_, options_)
                    : linear(context, a, w, out_, options_));
  }

  LinearSurvey survey() {
    stage();
    LinearSurvey result;
    const auto& [a, w, up, segments] = operands_;
    const Factor* second = up ? &*up : nullptr;
    const Context context = context_for_our_kernels();
    raise_on_error(segments ? survey_grouped_linear(context, a, w, second, *segments, out_, options_, result)
                            : survey_linear(context, a, w, second, out_, options_, result));
    return result;
  }

 private:
  bool by_library() {
    return !operands_.segments && !operands_.up &&
           multiply_by_library(call_, operands_.a, operands_.w, out_, options_);
  }

  Context context_for_our_kernels() {
    return call_.context(
        operands_.segments ? 0 : fastest_linear_workspace_size(call_.device(), operands_.a, operands_.w));
  }

  // Refuses a wrong call, in terms of the operands that it has at this point.
  problem::Linear problem() const {
    problem::Linear result;
    const auto& [a, w, up, segments] = operands_;
    raise_on_error(api::linear_problem(a, w, up ? &*up : nullptr, out_, options_, result,
                                       segments ? &*segments : nullptr));
    return result;
  }

  // The operands of most calls need nothing, and a second check of them would cost the host time.
  bool is_usual() const {
    const auto& [a, w, up, segments] = operands_;
    if (up || a.view.data.shape.rank() == 0 || !is_aligned(a.view.data)) return false;
    if (api::holds_values(a)) return w.prepacked;
    const auto usual = [](const Factor& each) {
      const Scheme& scheme = each.view.scheme;
      return (scheme.format == Format::e4m3 || scheme.format == Format::int8) &&
             scheme.scale_format == ScaleFormat::fp32 &&
             (scheme.block.columns < 0 || scheme.block.columns >= 128) &&
             each.view.offset.dtype == DType::none;
    };
    return usual(a) && usual(w) && a.view.scheme.format == w.view.scheme.format && !w.prepacked &&
           w.view.data.shape.rank() > 0 && is_aligned(w.view.data) && a.view.data.shape.back() % 16 == 0;
  }

  // Returns whether the operands may have changed.
  bool stage() {
    if (!call_.device().is_gpu() || is_usual()) return false;
    const problem::Linear given = problem();
    if (given.empty() || given.k == 0) return false;
    raise_on_error(gpu::find_facts(call_.device().index, facts_));
    const bool as_codes = given.multiplies_codes() && !has_grouped_offsets(given) && !keeps_prepacked(given);
    if (as_codes) {
      stage_codes();
    } else {
      prepack_weights();
    }
    Factor& a = operands_.a;
    a.view.data = aligned_rows(call_, a.view.data);
    if (given.a.quantized() && operands_.w.prepacked && !matmul::is_tuned(call_.device(), problem()))
      a = decoded(a);
    return true;
  }

  // A correction for each group makes an 8-bit kernel slower than decoding the activations.
  static bool has_grouped_offsets(const problem::Linear& given) {
    return given.blockwise() && (given.a.offset || given.w[0].offset);
  }

  // Experts are too large to copy, and integer sums stay exact. A batch-invariant product must not choose by
  // M.
  static bool keeps_prepacked(const problem::Linear& given) {
    if (!given.w[0].prepacked()) return false;
    if (given.grouped) return true;
    return given.a.format != Format::int8 && (given.batch_invariant || given.m < kTokensToUnpackFor);
  }

  template <class Change>
  void for_each_weight(Change change) {
    change(operands_.w);
    if (operands_.up) change(*operands_.up);
  }

  void stage_codes() {
    for_each_weight([&](Factor& w) {
      if (w.prepacked)
        w = unpacked_copy(call_, prepacked_view_of(w), w.view.shape.rank() == 3, call_.temporaries());
      if (!operands_.segments || api::is_transposed(w.view.data))
        w.view.data = aligned_rows(call_, w.view.data);
    });
    // Only the sm90 family needs block scales in fp32.
    const problem::Linear plain = problem();
    if (!facts_->hopper || !plain.blockwise()) return;
    widen_scales(operands_.a, plain.a);
    widen_scales(operands_.w, plain.w[0]);
    if (operands_.up) widen_scales(*operands_.up, plain.w[1]);
  }

  void widen_scales(Factor& factor, const problem::Operand& operand) {
    Scheme& scheme = factor.view.scheme;
    if (factor.plain || operand.scale.dtype == DType::fp32 || operand.offset || scheme.two_level() ||
        scheme.block.rows < 0)
      return;
    scheme.scale_format = ScaleFormat::fp32;
    scheme.scale_layout = ScaleLayout::row_major;
    factor.view.scale =
        call_.allocate(quantized_layout(factor.view.shape, scheme).scale, call_.temporaries());
    raise_on_error(api::widen_scales(call_.context(), operand, factor.view.scale));
  }

  void prepack_weights() {
    const Factor& first = operands_.w;
    if (operands_.segments || first.prepacked ||
        !prepack_helps(*facts_, first.view.scheme, first.view.offset.dtype))
      return;
    for_each_weight([&](Factor& w) {
      if (w.plain) {
        Tensor one = call_.temporaries().emplace_back(call_.allocate({DType::fp32, {1}, {1}}));
        w.view.scale = call_.view("a scale", torch::stable::fill_(one, 1));
      }
      PrepackedView view;
      call_.temporaries().push_back(prepacked_copy(call_, w.view, view));
      w = view;
    });
  }

  Factor decoded(const Factor& a) {
    const TensorView values = call_.allocate(aligned_layout(DType::bf16, a.view.shape), call_.temporaries());
    Tensor to = call_.temporaries().back();
    if (const auto bare = a.plain ? call_.borrow(a.view.data) : std::nullopt) {
      torch::stable::copy_(to, *bare);
    } else {
      raise_on_error(dequantize(call_.context(), a.view, values));
    }
    return values;
  }

  Call& call_;
  Operands operands_;
  const TensorView& out_;
  const LinearOptions& options_;
  const DeviceFacts* facts_ = nullptr;
};

}  // namespace

void multiply(Call& call, const Operands& operands, const TensorView& out, const LinearOptions& options) {
  Product(call, operands, out, options).run();
}

LinearSurvey survey(Call& call, const Operands& operands, const TensorView& out,
                    const LinearOptions& options) {
  return Product(call, operands, out, options).survey();
}

TensorLayout aligned_layout(DType dtype, const Dims& shape) {
  Dims padded = shape;
  padded.back() += -padded.back() & (16 / size_of(dtype) - 1);
  return {dtype, shape, contiguous_strides(padded)};
}

TensorView aligned_rows(Call& call, const TensorView& view) {
  if (!call.device().is_gpu() || api::element_count(view.shape) == 0 || is_aligned(view) ||
      view.shape.back() * size_of(view.dtype) > INT32_MAX)
    return view;
  const TensorView copy = call.allocate(aligned_layout(view.dtype, view.shape), call.temporaries());
  raise_on_error(api::copy_rows(call.context(), view, copy));
  return copy;
}

}  // namespace narrowcast::python

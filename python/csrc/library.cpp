// narrowcast/_core/vendor.py has the operator that this calls. The choice is made here, inside our own
// operators, so that a compiled graph makes it anew for each size of batch.
#include "python/csrc/library.hpp"

#include <torch/csrc/stable/library.h>

#include <algorithm>
#include <array>

#include "api/copies.hpp"
#include "api/geometry.hpp"
#include "api/operand.hpp"
#include "gpu/launch.hpp"
#include "matmul/run.hpp"
#include "narrowcast/formats/scalar.hpp"
#include "python/csrc/errors.hpp"
#include "python/csrc/scheme_code.hpp"

namespace narrowcast::python {
namespace {

constexpr int64_t kLeastFp8Tokens = 256;
constexpr int64_t kPieceBytes = int64_t{64} << 20;

// Dequantizing a weight costs as much as multiplying a few hundred tokens by it. Up to sm_89, mma.sync is
// also the library's own instruction, and the library gains little.
int64_t least_weight_only_tokens(const DeviceFacts& facts) {
  if (facts.architecture.starts_with("gfx")) return 512;
  return facts.architecture.starts_with("sm_8") ? 2048 : 768;
}

bool call_torch(const Call& call, const TensorView& out, const QuantizedView& a, const QuantizedView& w,
                const TensorView& bias, bool fast_accum) {
  using torch::stable::detail::from;
  const auto tensor = [&](const TensorView& view) { return from(call.borrow(view)); };
  std::array stack{tensor(out),
                   tensor(a.data),
                   tensor(a.scale),
                   tensor(a.global_scale),
                   from(code_of(a.scheme)),
                   tensor(w.data),
                   tensor(w.scale),
                   tensor(w.global_scale),
                   from(code_of(w.scheme)),
                   tensor(bias),
                   from(fast_accum)};
  return torch_call_dispatcher("narrowcast::by_vendor", "", stack.data(), TORCH_ABI_VERSION) ==
             AOTI_TORCH_SUCCESS &&
         torch::stable::detail::to<bool>(stack[0]);
}

// Columns of a view, or elements of a vector.
TensorView columns_of(TensorView view, int64_t first, int64_t count) {
  if (!view.present()) return view;
  view.data = static_cast<std::byte*>(view.data) + first * size_of(view.dtype);
  view.shape.back() = count;
  return view;
}

bool multiply_in_pieces(Call& call, const TensorView& x, const Factor& w, const TensorView& out,
                        const TensorView& bias) {
  const Scheme& scheme = w.view.scheme;
  const int64_t n = w.view.shape[0];
  const int64_t k = w.view.shape[1];
  // fp16 may not hold a weight times a scale that our kernels apply in fp32.
  if (x.dtype == DType::fp16 && (scheme.block.columns < 0 || scheme.two_level())) return false;
  const int64_t most_rows = kPieceBytes / (2 * k) / 256 * 256;
  if (!w.prepacked || out.dtype != x.dtype || k % 8 != 0 || most_rows == 0) return false;

  const int64_t rows = formats::round_up(formats::ceil_div(n, formats::ceil_div(n, most_rows)), 256);
  const Tensor memory = call.allocate({x.dtype, {std::min(rows, n), k}, {k, 1}});
  for (int64_t first = 0; first < n; first += rows) {
    const TensorView piece =
        TensorView::contiguous(memory.data_ptr(), x.dtype, {std::min(rows, n - first), k});
    raise_on_error(api::expand(call.context(), w, first, piece));
    if (!call_torch(call, columns_of(out, first, piece.shape[0]), {.data = x}, {.data = piece},
                    columns_of(bias, first, piece.shape[0]), false))
      return false;
  }
  return true;
}

// As MX formats and NVFP4 have.
bool has_small_blocks(const Factor& factor) {
  const Scheme& scheme = factor.view.scheme;
  return !factor.plain && scheme.block.columns > 0 && scheme.block.columns <= 32 &&
         size_of(formats::scale_dtype(scheme.scale_format)) == 1 && factor.view.shape.back() % 32 == 0;
}

}  // namespace

bool multiply_by_library(Call& call, const Factor& a, const Factor& w, const TensorView& out,
                         const LinearOptions& options) {
  const Device device = call.device();
  const DeviceFacts* facts = nullptr;
  if (!device.is_gpu() || !gpu::find_facts(device.index, facts).ok() || !matmul::uses_library(*facts))
    return false;

  // The library rounds before anything else could be applied.
  const bool bare = !options.plan && !options.batch_invariant && options.activation == Activation::identity &&
                    options.scale == 1 && formats::holds_floats(out.dtype) &&
                    (!options.bias.present() || options.bias.dtype == out.dtype);
  if (!bare || w.view.shape.rank() != 2 || out.shape.rank() == 0 || api::element_count(out.shape) == 0 ||
      w.view.shape[1] == 0)
    return false;
  const int64_t tokens = api::element_count(out.shape) / out.shape.back();
  const bool weight_only = api::holds_values(a);
  const bool small_blocks = has_small_blocks(w) && a.view.shape.rank() > 0 && has_small_blocks(a);
  if (!small_blocks && tokens < (weight_only ? least_weight_only_tokens(*facts) : kLeastFp8Tokens))
    return false;

  LinearSurvey survey;
  if (!survey_linear({}, a, w, nullptr, out, options, survey).ok()) return false;
  if (weight_only) return multiply_in_pieces(call, a.view.data, w, out, options.bias);
  return !w.prepacked && !api::has_offset(a) && !api::has_offset(w) &&
         call_torch(call, out, a.view, w.view, options.bias, options.fast_accum);
}

}  // namespace narrowcast::python

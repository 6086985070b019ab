// The operations. None allocates or synchronises: on a GPU each is queued on the context's stream.
// Tensors of values and of codes need `has_rows()`, with any row stride and any element's alignment.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "narrowcast/activation.hpp"
#include "narrowcast/context.hpp"
#include "narrowcast/quantized.hpp"
#include "narrowcast/scheme.hpp"
#include "narrowcast/status.hpp"
#include "narrowcast/tensor.hpp"

namespace narrowcast {

// Contiguous integers, shaped as the first dimensions of x. Each names the slot of the output that gets that
// part of x. The output ends in the other dimensions of x, and those before them count its slots.
struct RowSlots {
  RowSlots(const int32_t* slots, const Dims& sizes) : data(slots), bytes_each(sizeof(*slots)), shape(sizes) {}
  RowSlots(const int64_t* slots, const Dims& sizes) : data(slots), bytes_each(sizeof(*slots)), shape(sizes) {}

  const void* data;
  int bytes_each;
  Dims shape;
};

struct QuantizeOptions {
  // Static values, laid out as their namesakes in the output. Each is copied there, or may be that very view.
  TensorView scale{};
  TensorView zero_point{};
  TensorView global_scale{};
  std::optional<float> scale_value{};  // a static per-tensor fp32 scale, passed by value

  TensorView amax{};           // replaces the measured amax: one float, or one for each token
  TensorView channel_scale{};  // [K] floats that multiply x first
  TensorView num_rows{};       // one int32; later rows are neither read nor written

  // [K] floats, or [..., K] for each matrix of x. Each block's scale is searched for the least squared error,
  // with each column's weighted by these. A block needs to lie within a row.
  TensorView importance{};

  // A slot out of range gets nothing. The output's codes may have rows at up to three strides.
  std::optional<RowSlots> rows{};
};

// Enough for any options, on any device. The CPU needs none.
size_t quantize_workspace_size(const TensorView& x, const Scheme& scheme);
size_t amax_workspace_size(const TensorView& x, Block block);

// Enough for these options, which may be less.
size_t quantize_workspace_size(const TensorView& x, const Scheme& scheme, const QuantizeOptions& options);

// x is fp32, fp16 or bf16. It may also be a transposed matrix.
Status quantize(const Context& context, const TensorView& x, const QuantizedView& q,
                const QuantizeOptions& options = {});

// x is FP8 with one scale, and stands for its fp32 values.
Status quantize(const Context& context, const QuantizedView& x, const QuantizedView& q,
                const QuantizeOptions& options = {});

// The next two quantize y, which they work out in fp32 and round to the type of x. The scale must be static
// or lie within a row, and `options` may hold no `amax`, `channel_scale`, `importance` or `rows`. They
// need no workspace.

struct RmsNormOptions {
  float eps = 1e-6F;
  float weight_offset = 0;
  TensorView residual{};  // as x. It gets x added in place, and that sum is normalised
  TensorView y_out{};     // as x
};

// y = x / sqrt(mean(x²) + eps) × (weight + weight_offset). `weight` is [K], in fp32 or the type of x.
Status rms_norm_quantize(const Context& context, const TensorView& x, const TensorView& weight,
                         const QuantizedView& q, const RmsNormOptions& norm = {},
                         const QuantizeOptions& options = {});

struct GateOptions {
  Activation activation = Activation::silu;
  TensorView y_out{};  // of q's shape, and the type of x
  SwiGlu swiglu{};     // for Activation::swiglu
};

// y = activation(the first half of each row of x) × its second half.
Status gated_quantize(const Context& context, const TensorView& x, const QuantizedView& q,
                      const GateOptions& gate = {}, const QuantizeOptions& options = {});

// out is fp32, fp16 or bf16.
Status dequantize(const Context& context, const QuantizedView& q, const TensorView& out);

// The largest magnitude in each block. `out` is fp32, shaped as that block's row-major scales.
Status amax(const Context& context, const TensorView& x, Block block, const TensorView& out);

struct CastOptions {
  bool saturate = true;  // if not, overflow gives infinity, or NaN where the format has no infinity
};

// Encodes x with no scale. `out` is shaped as the `data` of a quantized tensor.
Status cast(const Context& context, const TensorView& x, Format format, const TensorView& out,
            const CastOptions& options = {});

// Copies the scales, and any zero points or offsets, into another layout. Codes and global scales do not
// depend on the layout, so those of `to` are not touched.
Status with_layout(const Context& context, const QuantizedView& from, const QuantizedView& to);

// Rewrites e4m3 as e4m3fnuz with doubled scales, which means the same values.
// The scheme of `to` is `fnuz_scheme(from.scheme)`.
Status to_fnuz(const Context& context, const QuantizedView& from, const QuantizedView& to);
Scheme fnuz_scheme(const Scheme& scheme);

}  // namespace narrowcast

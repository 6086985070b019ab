// The scale stage: from a block's extent to its scale, and that scale to memory.
#pragma once

#include <cstdint>

#include "narrowcast/device/decode.hpp"
#include "narrowcast/device/device.hpp"
#include "narrowcast/device/encode.hpp"
#include "narrowcast/device/memory.hpp"
#include "narrowcast/formats/element.hpp"
#include "narrowcast/formats/scalar.hpp"
#include "narrowcast/kernels/quantize/arguments.hpp"
#include "narrowcast/kernels/quantize/extent.hpp"
#include "narrowcast/kernels/quantize/position.hpp"

namespace narrowcast::kernels {

// x / divisor, correctly rounded, given the correctly rounded reciprocal of a positive divisor (Markstein).
// Neither the quotient nor the remainder may leave the normal range. This order of signs keeps -0.
NC_DEVICE float divide_by_reciprocal(float x, float divisor, float reciprocal) {
  const float estimate = x * reciprocal;
  return fmaf(-fmaf(estimate, divisor, -x), reciprocal, estimate);
}

struct BlockScale {
  uint32_t bits = 0;  // as stored
  float divisor = 1;  // the stored scale times any global scale; NaN for a NaN block
  int32_t zero_point = 0;
  bool blank = false;  // a NaN block, whose codes are zero
};

// Tuned kernels get only a whole code_max, which makes the remainder exact however small amax is.
template <class R>
NC_DEVICE float amax_over_code_max(const ScaleRule& rule, float amax) {
  return R::kGeneral ? device::divide(amax, rule.code_max)
                     : divide_by_reciprocal(amax, rule.code_max, rule.code_max_reciprocal);
}

// Exact wherever e4m3 can tell. Real division is slow for zero, and blocks of zeros are common.
NC_DEVICE float over_global_scale(float scale, float global_scale) {
  if (global_scale >= 0x1p-72F && global_scale <= 0x1p100F) [[likely]] {
    return divide_by_reciprocal(fminf(scale, 512 * global_scale), global_scale,
                                device::reciprocal(global_scale));
  }
  return device::divide(scale, global_scale);
}

NC_DEVICE uint32_t pow2_exponent_field(const ScaleRule& rule, float amax) {
  const uint32_t bits = formats::bits_of(amax);
  const int32_t field =
      bits <= rule.pow2_underflow ? 0 : (static_cast<int32_t>(bits) + rule.pow2_addend) >> 23;
  return formats::smaller(formats::larger(field, rule.min_exponent_field), rule.max_exponent_field);
}

// Rounds a positive scale to its type, saturating.
NC_DEVICE uint32_t stored_bits(DType dtype, float scale) {
  if (dtype == DType::fp32) return formats::bits_of(scale);
  if (dtype == DType::e4m3) return device::encode_bytes<Format::e4m3>(scale, 0, 0, 0);
  return formats::from_float(dtype, fminf(scale, formats::largest_finite(dtype)));
}

// `global_scale` is 1 unless the scheme has two levels. Free of branches in a tuned kernel with one level.
template <class R>
NC_DEVICE BlockScale dynamic_scale(const QuantizeArgs& args, Extent extent, float global_scale) {
  const ScaleRule& rule = args.rule;
  const DType dtype = args.out_scale.dtype;
  const float above = formats::float_of(extent.above);
  const float below = formats::float_of(extent.below);
  if (rule.amax_only) return {.bits = formats::from_float(DType::fp32, above)};

  bool finite = extent.above < formats::kInfinityBits && global_scale > 0 && formats::is_finite(global_scale);
  const float amax = fminf(above, rule.amax_limit);
  const uint32_t exponent_field = pow2_exponent_field(rule, amax);
  float scale = 0;
  if (rule.zero_point) {
    finite = formats::is_finite(above + below);
    const float steps = formats::highest_value(rule.format) - formats::lowest_value(rule.format);
    scale = fmaxf(device::divide(above + below, steps), rule.min_scale);
  } else {
    scale = amax_over_code_max<R>(rule, amax);
    if (dtype == DType::e4m3) scale = over_global_scale(scale, global_scale);
    scale = rule.pow2 ? formats::float_of(exponent_field << 23) : fmaxf(scale, rule.min_scale);
  }

  const uint32_t bits = dtype == DType::e8m0 ? exponent_field : stored_bits(dtype, scale);
  const float stored = device::to_float(dtype, bits);
  const float divisor = dtype == DType::e4m3 ? stored * global_scale : stored;
  const float nan = formats::float_of(formats::kNanBits);
  BlockScale result{.bits = finite ? bits : formats::from_float(dtype, nan),
                    .divisor = finite ? divisor : nan,
                    .blank = !finite};
  if (rule.zero_point && finite) {
    const float lowest = formats::lowest_value(rule.format);
    const float zero = rintf(lowest + device::divide(below, stored));
    result.zero_point =
        static_cast<int32_t>(device::clamp(zero, lowest, formats::highest_value(rule.format)));
  }
  return result;
}

NC_DEVICE BlockScale static_scale(const QuantizeArgs& args, Cell scale, float global_scale) {
  const uint64_t offset = args.scale_grid.offset(scale);
  BlockScale result{.bits = args.given_scale ? device::load_element(args.given_scale, offset)
                                             : formats::bits_of(args.scale_value)};
  result.divisor = device::to_float(args.given_scale.dtype, result.bits);
  if (args.given_global_scale) result.divisor *= global_scale;
  if (args.given_zero_point) result.zero_point = device::load<int32_t>(args.given_zero_point.at(offset));
  return result;
}

// Where a block's scale goes, for the one thread that writes it.
class ScaleWriter {
 public:
  NC_DEVICE ScaleWriter(const QuantizeArgs& args, Cell cell, bool responsible)
      : size_(size_of(args.out_scale.dtype)) {
    // With slots, a static scale is the tensor's, and any other a row's.
    if (args.scatter && !args.rule.is_static) {
      cell.row = output_row(args, cell.row);
      responsible &= cell.row != problem::kNoRow;
    }
    const uint64_t offset = args.scale_grid.offset(cell);
    if (responsible && args.out_scale) scale_ = args.out_scale.at(offset);
    if (responsible && args.out_zero_point) zero_point_ = args.out_zero_point.at(offset);
    device::compute_now(scale_);
  }

  NC_DEVICE void store(const BlockScale& scale) const {
    if (scale_ != nullptr) device::store_bits(scale_, size_, scale.bits);
    if (zero_point_ != nullptr) device::store(zero_point_, scale.zero_point);
  }

 private:
  uint32_t size_;
  std::byte* scale_ = nullptr;
  std::byte* zero_point_ = nullptr;
};

// The outputs that belong to no block: a given global scale's copy, and a tiled layout's padding.
// The last blocks take them, since a plan may add some for the padding alone.
NC_DEVICE void store_margins(const QuantizeArgs& args) {
  const uint64_t thread =
      (args.grid.blocks - 1 - block_number(args.grid)) * device::block_size() + device::thread_index();
  if (args.out_global_scale && thread == 0) {
    device::store(args.out_global_scale.data, device::load_global_scale(args.given_global_scale));
  }
  const formats::ScaleGrid& grid = args.scale_grid;
  if (!formats::is_tiled(grid.layout)) return;
  const Padding& padding = args.padding;
  const uint64_t threads = args.grid.blocks * device::block_size();
  NC_NO_UNROLL
  for (uint64_t i = thread; i < padding.cells; i += threads) {
    if (i < padding.right_cells) {
      const auto [row, column] = padding.right_width.divide(i);
      device::store(args.out_scale.data + grid.offset({row, grid.columns + column}), uint8_t{0});
    } else {
      // In the order of memory: bytes scattered from many waves would queue for the same cache lines.
      const uint64_t offset = padding.last_rows_offset + (i - padding.right_cells);
      if (grid.row_at(offset, padding.tiles_across) >= grid.rows)
        device::store(args.out_scale.data + offset, uint8_t{0});
    }
  }
}

}  // namespace narrowcast::kernels

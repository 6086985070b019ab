// Devices and products that exist only as descriptions. Planning reads no memory, so these are enough for it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "api/linear_problem.hpp"
#include "narrowcast/narrowcast.hpp"
#include "support/platform.hpp"

namespace narrowcast::support {

inline const DeviceFacts kH100{.name = "H100",
                               .architecture = "sm_90",
                               .multiprocessors = 132,
                               .threads_per_multiprocessor = 2048,
                               .wave_size = 32,
                               .dependent_launch = true,
                               .fp8_matrix = true,
                               .hopper = true,
                               .shared_bytes_per_multiprocessor = 228 << 10};
inline const DeviceFacts kA100{.name = "A100",
                               .architecture = "sm_80",
                               .multiprocessors = 108,
                               .threads_per_multiprocessor = 2048,
                               .wave_size = 32,
                               .shared_bytes_per_multiprocessor = 164 << 10};
inline const DeviceFacts kMi300{.name = "MI300",
                                .architecture = "gfx942",
                                .multiprocessors = 304,
                                .threads_per_multiprocessor = 2048,
                                .wave_size = 64,
                                .native_fp8 = Format::e4m3fnuz,
                                .fp8_matrix = true,
                                .shared_bytes_per_multiprocessor = 64 << 10};

struct MadeUpProduct {
  std::optional<Scheme> a{};  // without one, the activations are of type `values`
  Scheme w{};
  int64_t m = 1;
  int64_t n = 4096;
  int64_t k = 4096;
  int64_t batches = 1;
  DType values = DType::bf16;
  DType out_dtype = DType::bf16;
  bool prepacked = true;  // where the activations are not quantized, or the weight has four bits
  bool gated = false;
  bool fast_accum = false;
  bool batch_invariant = false;
  bool grouped = false;  // then `batches` counts the experts, which share the m rows

  problem::Linear problem() const {
    uintptr_t next = 0;
    // NOLINTNEXTLINE(performance-no-int-to-ptr): the addresses need only be aligned and far apart
    const auto address = [&] { return reinterpret_cast<std::byte*>(next += uintptr_t{1} << 44); };
    const auto factor = [&](const std::optional<Scheme>& scheme, const Dims& shape) -> Factor {
      if (!scheme) return TensorView::contiguous(address(), values, shape);
      return quantized_layout(shape, *scheme).view({address(), address(), address(), address()});
    };
    PrepackedView packed{w, {batches, n, k}};
    packed.memory = {address(), prepacked_size(packed)};
    const Factor weight =
        (!a || formats::is_packed(w.format)) && prepacked ? packed : factor(w, packed.shape);
    const auto rows_of = [&](int64_t columns) {
      return grouped ? Dims{m, columns} : Dims{batches, m, columns};
    };
    const SegmentsView segments{.starts = TensorView::contiguous(address(), DType::int32, {batches}),
                                .counts = TensorView::contiguous(address(), DType::int32, {batches})};
    problem::Linear result;
    require(api::linear_problem(factor(a, rows_of(k)), weight, gated ? &weight : nullptr,
                                TensorView::contiguous(address(), out_dtype, rows_of(n)),
                                {.fast_accum = fast_accum, .batch_invariant = batch_invariant}, result,
                                grouped ? &segments : nullptr));
    return result;
  }
};

}  // namespace narrowcast::support

#include "gpu/floor.hpp"

#include <cstring>

#include "gpu/runtime.hpp"
#include "narrowcast/formats/bits.hpp"
#include "narrowcast/plan/plan.hpp"

namespace narrowcast::gpu {
namespace {

template <size_t CodeBytes>
void move_on_cpu(const FloorArgs args) {
  for (uint64_t unit = 0; unit < args.units; ++unit) {
    std::byte* values = args.values + 16 * unit;
    std::byte* codes = args.codes + CodeBytes * unit;
    if (args.writes_values) {
      for (size_t i = 0; i < 16; i += CodeBytes) std::memcpy(values + i, codes, CodeBytes);
    } else {
      std::memcpy(codes, values, CodeBytes);
    }
  }
}

}  // namespace

Status run_floor(const Context& context, const FloorArgs& args) {
  if (!context.device.is_gpu()) {
    const auto narrow = args.code_bytes == 4 ? move_on_cpu<4> : move_on_cpu<2>;
    (args.code_bytes == 8 ? move_on_cpu<8> : narrow)(args);
    return {};
  }
  DeviceFacts facts;
  Status status = gpu_facts(context.device.index, facts);
#ifdef NC_FLOOR_KERNEL
  if (!status.ok()) return status;
  constexpr uint32_t kThreads = 256;
  const bool plain = context.choices != nullptr && context.choices->plain_launch;
  const int64_t blocks = formats::ceil_div(static_cast<int64_t>(args.units), kThreads);
  status = launch({.device = context.device.index,
                   .stream = context.stream,
                   .kernel = floor_kernel(args),
                   .args = &args,
                   .blocks = static_cast<uint32_t>(blocks),
                   .threads = kThreads,
                   .dependent = facts.dependent_launch && !plain});
#endif
  return status;
}

}  // namespace narrowcast::gpu

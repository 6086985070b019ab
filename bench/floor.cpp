#include "bench/floor.hpp"

#include <cstring>

#include "gpu/runtime.hpp"
#include "narrowcast/formats/bits.hpp"
#include "narrowcast/plan/plan.hpp"
#include "support/platform.hpp"

namespace narrowcast::bench {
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

void run_floor(const Context& context, const FloorArgs& args) {
  if (!context.device.is_gpu()) {
    if (args.code_bytes == 8) return move_on_cpu<8>(args);
    return args.code_bytes == 4 ? move_on_cpu<4>(args) : move_on_cpu<2>(args);
  }
#ifdef NC_BENCH_GPU
  constexpr uint32_t kThreads = 256;
  DeviceFacts facts;
  support::require(gpu_facts(context.device.index, facts));
  const int64_t blocks = formats::ceil_div(static_cast<int64_t>(args.units), kThreads);
  support::require(gpu::launch({.device = context.device.index,
                                .stream = context.stream,
                                .kernel = floor_kernel(args),
                                .args = &args,
                                .blocks = static_cast<uint32_t>(blocks),
                                .threads = kThreads,
                                .dependent = facts.dependent_launch && !context.choices->plain_launch}));
#endif
}

}  // namespace narrowcast::bench

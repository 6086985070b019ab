#include "gpu/floor.hpp"
#include "narrowcast/device/device.hpp"

namespace narrowcast::gpu {
namespace {

// Every loaded bit reaches the output, or the compiler would narrow the load.
template <class Codes, bool WritesValues>
NC_KERNEL void move_bytes(const FloorArgs args) {
  const uint64_t unit = uint64_t{device::block_index()} * device::block_size() + device::thread_index();
  std::byte* values = args.values + unit * sizeof(device::Words<4>);
  std::byte* codes = args.codes + unit * sizeof(Codes);
  device::compute_now(values);
  device::compute_now(codes);

  device::wait_for_inputs();
  if (unit >= args.units) return;
  if constexpr (WritesValues) {
    const auto bits = uint64_t{device::load<Codes>(codes)};
    const auto low = static_cast<uint32_t>(bits);
    const auto high = static_cast<uint32_t>(bits >> 32);
    device::store(values, device::Words<4>{{low, high + 1, ~low, high ^ low}});
  } else {
    const auto words = device::load<device::Words<4>>(values);
    const uint32_t low = words.word[0] ^ words.word[1];
    const uint32_t high = words.word[2] ^ words.word[3];
    device::store(codes, static_cast<Codes>(sizeof(Codes) == 8 ? uint64_t{high} << 32 | low : low ^ high));
  }
}

template <class Codes>
const void* kernel_for(bool writes_values) {
  return writes_values ? device::kernel_handle<FloorArgs, move_bytes<Codes, true>>()
                       : device::kernel_handle<FloorArgs, move_bytes<Codes, false>>();
}

}  // namespace

const void* floor_kernel(const FloorArgs& args) {
  if (args.code_bytes == 8) return kernel_for<uint64_t>(args.writes_values);
  return args.code_bytes == 4 ? kernel_for<uint32_t>(args.writes_values)
                              : kernel_for<uint16_t>(args.writes_values);
}

}  // namespace narrowcast::gpu

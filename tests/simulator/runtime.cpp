// The simulator as the library's GPU runtime: each simulated target is one device.
#include "gpu/runtime.hpp"

#include <array>
#include <cstring>
#include <new>

#include "support/platform.hpp"
#include "tests/simulator/machine.hpp"

namespace narrowcast {
namespace gpu {
namespace {

struct Target {
  const char* architecture;
  device::Isa isa;
};

using enum device::MatrixUnit;

constexpr std::array kTargets{
    Target{"sm_80", {.wave_size = 32, .wave_reduce = true, .ptx = true, .matrix_unit = mma_sync}},
    Target{"sm_89",
           {.wave_size = 32, .wave_reduce = true, .ptx = true, .ptx_fp8 = true, .matrix_unit = mma_sync}},
    Target{"sm_100a",
           {.wave_size = 32,
            .wave_reduce = true,
            .ptx = true,
            .ptx_fp8 = true,
            .ptx_fp4 = true,
            .matrix_unit = mma_sync}},
    Target{"gfx90a", {.wave_size = 64, .matrix_unit = mfma}},
    Target{"gfx942", {.wave_size = 64, .amd_fnuz = true, .matrix_unit = mfma}},
    Target{"gfx950", {.wave_size = 64, .amd_ocp = true, .amd_fp4 = true, .matrix_unit = mfma}},
    Target{"gfx1100", {.wave_size = 32, .matrix_unit = wmma11}},
    Target{"gfx1201", {.wave_size = 32, .amd_ocp = true, .matrix_unit = wmma12}},
};

// The least of that vendor's cards.
size_t shared_bytes_of(const Target& target) { return (target.isa.ptx ? 99 : 64) << 10; }

}  // namespace

const BuildInfo kBuild{"", "simulator", "", 0};

int device_count(std::string& /*why*/) { return static_cast<int>(kTargets.size()); }

Status query_facts(int device, DeviceFacts& facts) {
  const Target& target = kTargets.at(device);
  // So small that test-sized tensors reach the plans meant for large ones.
  facts = {.name = std::string("simulated ") + target.architecture,
           .architecture = target.architecture,
           .multiprocessors = 2,
           .threads_per_multiprocessor = 1024,
           .wave_size = static_cast<int>(target.isa.wave_size),
           .native_fp8 = target.isa.amd_fnuz ? Format::e4m3fnuz : Format::e4m3,
           .fp8_matrix = target.isa.ptx_fp8 ||
                         (target.isa.matrix_unit == mfma && (target.isa.amd_fnuz || target.isa.amd_ocp)),
           .shared_bytes_per_multiprocessor = shared_bytes_of(target)};
  return {};
}

Status launch(const LaunchRequest& request) {
  const auto entry = reinterpret_cast<simulator::Entry>(const_cast<void*>(request.kernel));
  if (request.shared_bytes > shared_bytes_of(kTargets.at(request.device)))
    return {StatusCode::device_error, "too much shared memory"};
  const std::string fault = simulator::run(kTargets.at(request.device).isa, entry, request.args,
                                           request.blocks, request.threads, request.shared_bytes);
  return fault.empty() ? Status() : Status(StatusCode::device_error, fault);
}

}  // namespace gpu

namespace support::gpu {

std::shared_ptr<std::byte> allocate(int /*device*/, size_t bytes, size_t margin, size_t used) {
  constexpr std::align_val_t kAlignment{256};
  auto* memory = static_cast<std::byte*>(operator new(bytes, kAlignment));
  simulator::map_memory(memory + margin, used);
  return {memory, [margin](std::byte* dying) {
            simulator::unmap_memory(dying + margin);
            operator delete(dying, kAlignment);
          }};
}

void copy(void* to, const void* from, size_t bytes) { std::memcpy(to, from, bytes); }
void fill(void* to, std::byte value, size_t bytes) { std::memset(to, static_cast<int>(value), bytes); }

}  // namespace support::gpu
}  // namespace narrowcast

// Where an operation runs, and with what.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "narrowcast/scheme.hpp"
#include "narrowcast/status.hpp"

namespace narrowcast {

struct Device {
  enum class Kind : uint8_t { cpu, gpu };

  Kind kind = Kind::cpu;
  int index = 0;

  static constexpr Device cpu() { return {}; }
  static constexpr Device gpu(int index) { return {Kind::gpu, index}; }
  constexpr bool is_gpu() const { return kind == Kind::gpu; }
  constexpr bool operator==(const Device&) const = default;
};

// Calls `body` on ranges that cover [0, count) once, of about `grain` or more, and returns when all are done.
using ParallelFor = void (*)(int64_t count, int64_t grain, void (*body)(int64_t begin, int64_t end, void*),
                             void* state);

namespace plan {
struct Choices;
}

class TuningTable;

struct Context {
  Device device{};
  void* stream = nullptr;              // a cudaStream_t or hipStream_t of that device
  std::span<std::byte> workspace{};    // on that device, with any contents; one stream at a time may use it
  ParallelFor parallel_for = nullptr;  // the CPU's threads; null runs on the calling thread
  const plan::Choices* choices = nullptr;  // forces a kernel variant, for tests and benchmarks
  const TuningTable* tuning = nullptr;     // plans for matrix products; the cost model covers the rest
};

struct DeviceFacts {
  std::string name{};
  std::string architecture{};  // as in "sm_90" or "gfx942"
  int multiprocessors = 0;
  int threads_per_multiprocessor = 0;
  int wave_size = 0;
  bool dependent_launch = false;     // a kernel may start while its predecessor drains
  Format native_fp8 = Format::e4m3;  // what the matrix units take
  bool fp8_matrix = false;           // this build multiplies that format here without widening it
  bool hopper = false;               // this build has the Hopper matmuls, and the device runs them
  size_t shared_bytes_per_multiprocessor = 0;
  int largest_cluster = 8;  // in blocks; a partition of a Hopper card may have room for fewer

  bool multiplies(Format format) const {
    return fp8_matrix && (format == native_fp8 || (format == Format::e5m2 && native_fp8 == Format::e4m3));
  }
};

struct BuildInfo {
  std::string_view version;
  std::string_view backend;        // "cuda", "hip" or "none"
  std::string_view architectures;  // separated by spaces
  int runtime_major = 0;           // of CUDA or HIP
};

BuildInfo build_info();

// Zero without a GPU, a driver or a GPU back end.
int gpu_count();

// Fails, and says what to do, if this build cannot run on the GPU. `facts` then stays as it was.
Status gpu_facts(int index, DeviceFacts& facts);

}  // namespace narrowcast

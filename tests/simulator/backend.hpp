// The device abstraction (narrowcast/device/device.hpp) on the simulator.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <source_location>

#include "narrowcast/device/isa.hpp"
#include "narrowcast/formats/scalar.hpp"
#include "tests/simulator/instructions.hpp"
#include "tests/simulator/machine.hpp"
#include "tests/simulator/shared_memory.hpp"

#define NC_DEVICE inline
#define NC_KERNEL
#define NC_ROOMY_KERNEL
#define NC_KERNEL_OF(threads, resident)
#define NC_KERNEL_WITHIN(registers)
#define NC_IN_PLACE
#define NC_SHARED static
#define NC_TABLE inline constexpr
#define NC_UNROLL
#define NC_NO_UNROLL
#define NC_HAS_PTX 1
#define NC_HAS_AMDGCN 1

namespace narrowcast::device {

using Site = std::source_location;

inline constexpr MatrixUnit kMatrixUnits[]{MatrixUnit::mma_sync, MatrixUnit::mfma, MatrixUnit::wmma11,
                                           MatrixUnit::wmma12};

inline Isa isa() { return simulator::position.isa; }
inline uint32_t thread_index() { return simulator::position.thread; }
inline uint32_t block_index() { return simulator::position.block; }
inline uint32_t block_size() { return simulator::position.block_size; }
inline void barrier(Site site = Site::current()) { simulator::barrier(site); }
inline void wait_for_inputs(Next /*next*/ = Next::at_once) { simulator::wait_for_inputs(); }

template <class T>
void compute_now(T& /*value*/) {}
inline uint32_t opaque(uint32_t value) { return value; }
inline void keep_load_order() {}

inline uint32_t shuffle_xor(uint32_t value, uint32_t lane_mask, Site site = Site::current()) {
  const auto lanes = simulator::exchange({value}, site);
  const uint32_t source = (thread_index() % lanes.size()) ^ lane_mask;
  if (source < lanes.size()) return lanes[source][0];
  simulator::fault("shuffle from outside the wave");
  return value;
}

inline uint32_t shuffle(uint32_t value, uint32_t lane, Site site = Site::current()) {
  const auto lanes = simulator::exchange({value}, site);
  if (lane < lanes.size()) return lanes[lane][0];
  simulator::fault("shuffle from outside the wave");
  return value;
}

inline uint64_t ballot(bool vote, Site site = Site::current()) {
  const auto lanes = simulator::exchange({vote ? 1U : 0U}, site);
  uint64_t votes = 0;
  for (size_t lane = 0; lane < lanes.size(); ++lane) votes |= uint64_t{lanes[lane][0]} << lane;
  return votes;
}

inline uint32_t count_bits(uint64_t bits) { return std::popcount(bits); }

inline uint32_t wave_max(uint32_t value, Site site = Site::current()) {
  return std::ranges::max(simulator::exchange({value}, site))[0];
}

template <class T>
T poisoned() {
  std::array<uint8_t, sizeof(T)> bytes;
  bytes.fill(0xFF);
  return __builtin_bit_cast(T, bytes);
}

template <class T, int N>
class Shared {
 public:
  T load(uint32_t index) {
    Element& element = at(index);
    element.accesses.note_read();
    return element.value;
  }

  void store(uint32_t index, T value) {
    Element& element = at(index);
    element.accesses.note_write();
    element.value = value;
  }

 private:
  struct Element {
    T value = poisoned<T>();
    simulator::Accesses accesses{};
  };

  Element& at(uint32_t index) {
    if (block_serial_ != simulator::position.block_serial) elements_.fill({});
    block_serial_ = simulator::position.block_serial;
    if (index >= N) simulator::fault("out-of-bounds access to shared memory");
    return elements_[index % N];
  }

  std::array<Element, N> elements_{};
  uint64_t block_serial_ = 0;
};

template <class T>
T load(const void* address) {
  if (!simulator::check_access(address, sizeof(T), alignof(T))) return poisoned<T>();
  T value;
  std::memcpy(&value, address, sizeof(T));
  return value;
}

template <class T>
void store(void* address, const T& value) {
  if (simulator::check_access(address, sizeof(T), alignof(T))) std::memcpy(address, &value, sizeof(T));
}

using simulator::shared_memory;

template <class T>
T load_shared(const void* address) {
  T value{};
  simulator::read_shared(address, &value, sizeof(T));
  return value;
}

template <class T>
void store_shared(void* address, const T& value) {
  simulator::write_shared(address, &value, sizeof(T));
}

namespace ptx {

inline void cp_async(void* to, const void* from, bool inside) {
  const Words<4> value = inside ? load<Words<4>>(from) : Words<4>{};
  simulator::begin_copy(to, &value);
}

inline void cp_async_commit_group() { simulator::commit_copies(); }

template <int Pending>
void cp_async_wait_group() {
  simulator::wait_for_copies(Pending);
}

}  // namespace ptx

// No other thread runs in between.
inline uint32_t atomic_add(uint32_t* address, uint32_t value) {
  const auto before = load<uint32_t>(address);
  store(address, before + value);
  return before;
}

template <class Args, void (*Kernel)(Args)>
const void* kernel_handle() {
  const simulator::Entry entry = [](const void* args) { Kernel(*static_cast<const Args*>(args)); };
  return reinterpret_cast<const void*>(entry);
}

inline float divide(float a, float b) { return a / b; }
inline float clamp(float value, float low, float high) { return std::fmin(std::fmax(value, low), high); }

inline float max_or_nan(float value, float least) { return value < least ? least : value; }
inline float rough_exp2(float value) { return value < -126 ? 0 : std::exp2(value); }
inline float rough_rsqrt(float value) { return static_cast<float>(1 / std::sqrt(double{value})); }
inline float rough_reciprocal(float value) { return std::fabs(value) > 0x1p126F ? 0 : 1 / value; }

// Wrong wherever the abstraction promises nothing.
inline float reciprocal(float value) {
  return value >= 0x1p-126F && value <= 0x1p100F ? 1 / value : 12345.0F;
}

// Sets the sign bits, which callers must not rely on.
template <DType>
uint32_t max_magnitudes(uint32_t a, uint32_t b) {
  return std::max(a & 0x7FFFU, b & 0x7FFFU) | std::max(a & 0x7FFF0000U, b & 0x7FFF0000U) | 0x80008000U;
}

inline FloatPair widen_fp16(uint32_t pair) {
  return {formats::to_float(DType::fp16, pair & 0xFFFF), formats::to_float(DType::fp16, pair >> 16)};
}

// Gives NVIDIA's NaN, which is not the contract's.
template <DType T>
uint32_t pack_halves(float low, float high) {
  const auto round = [](float value) { return std::isnan(value) ? 0x7FFFU : formats::from_float(T, value); };
  return round(low) | round(high) << 16;
}

}  // namespace narrowcast::device

// A GPU on host fibers. It runs one block at a time, and each wave as far as it can before the next, which
// is the order that exposes a missing barrier.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <source_location>
#include <span>
#include <string>

#include "narrowcast/device/isa.hpp"

namespace narrowcast::simulator {

// Where the running thread is.
struct Position {
  device::Isa isa{};
  uint32_t block = 0;
  uint32_t block_size = 0;
  uint32_t thread = 0;
  uint64_t block_serial = 0;  // differs for every block that has ever run
  uint32_t barriers = 0;      // that this block has passed
};

extern Position position;

using Entry = void (*)(const void* args);

// Returns the first fault, or nothing. After one, no further block starts.
std::string run(const device::Isa& isa, Entry entry, const void* args, uint32_t blocks, uint32_t threads);

// The thread carries on afterwards: unwinding a fiber is not worth the trouble.
void fault(const std::string& what);

void barrier(std::source_location site);

using Registers = std::array<uint32_t, 6>;

// Waits for the wave, and returns each lane's registers.
std::span<const Registers> exchange(const Registers& value, std::source_location site);

void wait_for_inputs();

// Whether the thread may make this access to global memory. If not, that is a fault.
bool check_access(const void* address, size_t size, size_t alignment);

void map_memory(const std::byte* begin, size_t size);
void unmap_memory(const std::byte* begin);

}  // namespace narrowcast::simulator

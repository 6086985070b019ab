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
std::string run(const device::Isa& isa, Entry entry, const void* args, uint32_t blocks, uint32_t threads,
                uint32_t shared_bytes = 0);

// The thread carries on afterwards: unwinding a fiber is not worth the trouble.
void fault(const std::string& what);

void barrier(std::source_location site);

// Of one place in shared memory. Two threads may touch it between barriers only if both read it.
class Accesses {
 public:
  void note_read() {
    if (write_.thread == kNobody) fault("read of uninitialised shared memory");
    if (write_.races()) fault("shared memory race: read after write with no barrier");
    read_ = {read_.races() ? kSeveral : position.thread, position.barriers};
  }

  // `parts` has a bit for each byte that is written. Threads may write different bytes of a word.
  void note_write(uint8_t parts = 0xF) {
    if ((write_.races() && (written_ & parts) != 0) || read_.races())
      fault("shared memory race: write with no barrier");
    written_ = write_.barriers == position.barriers ? written_ | parts : parts;
    write_ = {write_.races() ? kSeveral : position.thread, position.barriers};
  }

 private:
  static constexpr uint32_t kNobody = UINT32_MAX;
  static constexpr uint32_t kSeveral = UINT32_MAX - 1;

  struct Access {
    uint32_t thread = kNobody;
    uint32_t barriers = 0;

    bool races() const {
      return thread != kNobody && thread != position.thread && barriers == position.barriers;
    }
  };

  Access write_{};
  Access read_{};
  uint8_t written_ = 0;  // since the barrier before `write_`
};

using Registers = std::array<uint32_t, 16>;

// Waits for the wave, and returns each lane's registers.
std::span<const Registers> exchange(const Registers& value, std::source_location site);

void wait_for_inputs();

// Whether the thread may make this access to global memory. If not, that is a fault.
bool check_access(const void* address, size_t size, size_t alignment);

void map_memory(const std::byte* begin, size_t size);
void unmap_memory(const std::byte* begin);

}  // namespace narrowcast::simulator

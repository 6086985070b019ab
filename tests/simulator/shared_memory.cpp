#include "tests/simulator/shared_memory.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <deque>
#include <span>
#include <vector>

#include "tests/simulator/machine.hpp"

namespace narrowcast::simulator {
namespace {

constexpr size_t kVector = 16;

struct Word {
  Accesses accesses;
  bool in_flight = false;
};

struct Copies {
  std::deque<std::pair<size_t, void*>> begun;  // each one's group, and its address
  size_t groups = 0;
};

alignas(128) std::array<std::byte, size_t{256} << 10> memory;
std::vector<Word> words;
std::array<Copies, device::kMaxThreads> copies;

// Empty after a fault.
std::span<Word> words_at(const void* address, size_t size) {
  const size_t offset = reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(memory.data());
  if (offset >= 4 * words.size() || offset + size > 4 * words.size() ||
      offset % std::min(size, kVector) != 0) {
    fault("out-of-bounds or misaligned access to shared memory");
    return {};
  }
  const std::span found = std::span(words).subspan(offset / 4, (size + 3) / 4);
  if (std::ranges::any_of(found, &Word::in_flight)) fault("access to shared memory before its copy's wait");
  return found;
}

}  // namespace

void reset_shared_memory(uint32_t bytes, uint32_t threads) {
  words.assign(std::min<size_t>(bytes, memory.size()) / 4, {});
  for (Copies& each : std::span(copies).first(bytes == 0 ? 0 : threads)) each.begun.clear();
}

std::byte* shared_memory() { return memory.data(); }

void read_shared(const void* address, void* value, size_t size) {
  const std::span<Word> found = words_at(address, size);
  for (Word& word : found) word.accesses.note_read();
  if (!found.empty()) std::memcpy(value, address, size);
}

void write_shared(void* address, const void* value, size_t size) {
  const std::span<Word> found = words_at(address, size);
  const size_t parts = ((1U << std::min<size_t>(size, 4)) - 1) << reinterpret_cast<uintptr_t>(address) % 4;
  for (Word& word : found) word.accesses.note_write(static_cast<uint8_t>(parts));
  if (!found.empty()) std::memcpy(address, value, size);
}

// A copy may land at any time from now to its wait, so it counts as a write at both.
void begin_copy(void* address, const void* value) {
  write_shared(address, value, kVector);
  const std::span<Word> found = words_at(address, kVector);
  for (Word& word : found) word.in_flight = true;
  Copies& own = copies[position.thread];
  if (!found.empty()) own.begun.emplace_back(own.groups, address);
}

void commit_copies() { ++copies[position.thread].groups; }

void wait_for_copies(size_t pending_groups) {
  Copies& own = copies[position.thread];
  for (; !own.begun.empty() && own.begun.front().first + pending_groups < own.groups; own.begun.pop_front()) {
    const auto first =
        static_cast<size_t>(static_cast<std::byte*>(own.begun.front().second) - memory.data()) / 4;
    for (Word& word : std::span(words).subspan(first, kVector / 4)) {
      word.in_flight = false;
      word.accesses.note_write();
    }
  }
}

}  // namespace narrowcast::simulator

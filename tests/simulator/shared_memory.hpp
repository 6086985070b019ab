// A block's shared memory from its launch, with the copies that are on their way there.
#pragma once

#include <cstddef>
#include <cstdint>

namespace narrowcast::simulator {

// Forgets all that the last block wrote.
void reset_shared_memory(uint32_t bytes, uint32_t threads);

std::byte* shared_memory();

// An access must be aligned to its size, up to 16 bytes.
void read_shared(const void* address, void* value, size_t size);
void write_shared(void* address, const void* value, size_t size);

// The 16 bytes arrive when this thread waits for their group, and until then nothing may touch them.
void begin_copy(void* address, const void* value);
void commit_copies();
void wait_for_copies(size_t pending_groups);

}  // namespace narrowcast::simulator

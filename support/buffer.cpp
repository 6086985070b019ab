#include "support/buffer.hpp"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <new>

#include "support/platform.hpp"

namespace narrowcast::support {
namespace {

constexpr size_t kAlignment = 256;

// Guard bytes would hide a stray read from a memory checker.
size_t guard_size() {
  static const size_t size = std::getenv("NARROWCAST_NO_GUARD_BYTES") == nullptr ? kAlignment : 0;
  return size;
}

}  // namespace

Buffer::Buffer(Device device, size_t size, size_t misalignment)
    : device_(device), front_(guard_size() + misalignment), size_(size), back_(guard_size()) {
  const size_t total = std::max<size_t>(front_ + size_ + back_, 1);
  if (device.is_gpu()) {
    memory_ = gpu::allocate(device.index, total, front_, size_);
  } else {
    memory_.reset(static_cast<std::byte*>(operator new(total, std::align_val_t{kAlignment})),
                  [](std::byte* memory) { operator delete(memory, std::align_val_t{kAlignment}); });
  }
  fill(memory_.get(), total);
}

Buffer::Buffer(Device device, std::span<const uint8_t> contents, size_t misalignment)
    : Buffer(device, contents.size(), misalignment) {
  write(contents);
}

void Buffer::copy(void* to, const void* from, size_t size) const {
  if (size == 0) return;
  if (device_.is_gpu()) return gpu::copy(to, from, size);
  std::memcpy(to, from, size);
}

void Buffer::fill(std::byte* to, size_t size) const {
  if (device_.is_gpu()) return gpu::fill(to, std::byte{kPoison}, size);
  std::memset(to, kPoison, size);
}

void Buffer::write(std::span<const uint8_t> contents, size_t offset) const {
  copy(data() + offset, contents.data(), contents.size());
}

void Buffer::poison(size_t offset, size_t size) const { fill(data() + offset, size); }

Bytes Buffer::read() const {
  Bytes all(front_ + size_ + back_);
  copy(all.data(), memory_.get(), all.size());
  const std::span<const uint8_t> view(all);
  const auto intact = [](std::span<const uint8_t> guard) {
    return std::ranges::all_of(guard, [](uint8_t byte) { return byte == kPoison; });
  };
  if (!intact(view.first(front_)) || !intact(view.last(back_)))
    throw std::runtime_error("a guard byte was overwritten");
  const auto inside = view.subspan(front_, size_);
  return {inside.begin(), inside.end()};
}

Bytes Buffer::read(size_t offset, size_t size) const {
  Bytes part(size);
  copy(part.data(), data() + offset, size);
  return part;
}

void Buffer::repeat(size_t period) const {
  for (size_t done = period; done < size_; done *= 2)
    copy(data() + done, data(), std::min(done, size_ - done));
}

}  // namespace narrowcast::support

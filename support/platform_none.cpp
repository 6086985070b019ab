#include "support/platform.hpp"

namespace narrowcast::support::gpu {
namespace {

[[noreturn]] void no_gpu() { throw std::logic_error("this build has no GPU back end"); }

}  // namespace

std::shared_ptr<std::byte> allocate(int /*device*/, size_t /*bytes*/, size_t /*margin*/, size_t /*used*/) {
  no_gpu();
}
void copy(void* /*to*/, const void* /*from*/, size_t /*bytes*/) { no_gpu(); }
void fill(void* /*to*/, std::byte /*value*/, size_t /*bytes*/) { no_gpu(); }
Stream make_stream() { no_gpu(); }
std::function<double()> capture(const Stream& /*stream*/, const std::function<void()>& /*enqueue*/) {
  no_gpu();
}

}  // namespace narrowcast::support::gpu

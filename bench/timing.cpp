#include "bench/timing.hpp"

#include <algorithm>
#include <chrono>
#include <map>
#include <random>
#include <vector>

#include "narrowcast/formats/scalar.hpp"

namespace narrowcast::bench {

using support::Bytes;

Rotation::Rotation(Device device, size_t bytes, size_t copies)
    : pitch_(formats::round_up(static_cast<int64_t>(bytes), 512)), copies_(copies) {
  buffer = support::Buffer(device, pitch_ * copies);
}

size_t Rotation::copies_for(size_t bytes) {
  return std::min<size_t>(formats::ceil_div(256 << 20, bytes), 64);
}

const Bytes& normal_values(DType dtype) {
  static std::map<DType, Bytes> made;
  Bytes& bytes = made[dtype];
  if (!bytes.empty()) return bytes;
  std::mt19937 engine(1);
  std::normal_distribution<float> normal;
  for (int i = 0; i < 1000003; ++i) {
    const uint32_t bits = formats::from_float(dtype, normal(engine));
    for (int byte = 0; byte < size_of(dtype); ++byte) bytes.push_back(bits >> (8 * byte));
  }
  return bytes;
}

void fill_with_normal_values(const support::Buffer& buffer, DType dtype, int64_t first) {
  Bytes pattern = normal_values(dtype);
  std::ranges::rotate(pattern, pattern.begin() + first * size_of(dtype) % std::ssize(pattern));
  buffer.write(std::span(pattern).first(std::min(pattern.size(), buffer.size())));
  buffer.repeat(pattern.size());
}

double median_time(const support::gpu::Stream& stream, size_t calls,
                   const std::function<void(size_t)>& call) {
  size_t next = 0;
  const auto chain = [&] {
    for (size_t i = 0; i < calls; ++i) call(next++);
  };
  std::function<double()> replay = [&] {
    const auto start = std::chrono::steady_clock::now();
    chain();
    return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count();
  };
  if (stream) replay = support::gpu::capture(stream, chain);

  for (int warm_up = 0; warm_up < 3; ++warm_up) replay();
  std::vector<double> times(11);
  std::ranges::generate(times, replay);
  std::ranges::sort(times);
  return times[times.size() / 2] / static_cast<double>(calls);
}

}  // namespace narrowcast::bench

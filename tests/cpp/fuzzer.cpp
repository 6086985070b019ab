#include "tests/cpp/fuzzer.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

namespace narrowcast::test {
namespace {

constexpr double kMostBytes = 1 << 20;
constexpr Device kMissing = Device::gpu(9999);

}  // namespace

Fuzzer::Fuzzer(Device device, uint32_t seed)
    : random(seed), device_(device), odds_(random.pick({10, 40, 150})) {}

int64_t Fuzzer::wild_size() {
  const int64_t edge = int64_t{1} << random.pick({0, 7, 16, 19, 30, 31, 32, 38, 60, 62});
  return random.pick({random.between(-2, 3), edge + random.between(-1, 1), -edge, INT64_MAX, INT64_MIN});
}

Dims Fuzzer::spoiled(Dims dims) {
  if (!slips()) return dims;
  std::vector<int64_t> values(dims.begin(), dims.end());
  if (values.empty() || random.one_in(4)) values.resize(random.between(0, kMaxRank + 1), 1);
  if (values.size() > 1 && random.one_in(6)) std::swap(values.back(), values[values.size() - 2]);
  while (!values.empty() && !random.one_in(3)) {
    int64_t& value = values[random.between(0, std::ssize(values) - 1)];
    value = random.one_in(3) ? value ^ random.pick({1, 16}) : wild_size();
  }
  return Dims(values);
}

float Fuzzer::spoiled(float value) {
  using Limits = std::numeric_limits<float>;
  if (!slips()) return value;
  return random.pick(
      {0.0F, -1.0F, Limits::denorm_min(), Limits::max(), Limits::infinity(), Limits::quiet_NaN()});
}

Scheme Fuzzer::spoiled(Scheme scheme) {
  if (!slips()) return scheme;
  const auto byte = random.pick({random.between(0, 7), random.between(0, 255)});
  switch (random.between(0, 8)) {
    case 0: scheme.format = static_cast<Format>(byte); break;
    case 1: scheme.scale_format = static_cast<ScaleFormat>(byte); break;
    case 2: scheme.pow2 = static_cast<Pow2>(byte); break;
    case 3: scheme.scale_layout = static_cast<ScaleLayout>(byte); break;
    case 4: scheme.rounding = static_cast<Rounding>(byte); break;
    case 5: scheme.block.rows = static_cast<int>(wild_size()); break;
    case 6: scheme.block.columns = static_cast<int>(wild_size()); break;
    case 7: scheme.zero_point = !scheme.zero_point; break;
    default:
      scheme.*random.pick({&Scheme::code_max, &Scheme::min_scale, &Scheme::amax_limit}) = spoiled(3.0F);
  }
  return scheme;
}

Dims Fuzzer::shape() {
  const auto size = [this](int64_t usual) { return slips() ? wild_size() : usual; };
  const int64_t rows = size(random.between(0, 12));
  const int64_t columns = size(random.pick({random.between(0, 40), 16 * random.between(1, 18)}));
  return spoiled(random.pick({Dims{columns}, Dims{rows, columns}, Dims{size(2), rows, columns}}));
}

std::byte* Fuzzer::allocate(size_t size, int element) {
  if (slips() && !allocations_.empty()) {
    const Buffer& other = allocations_[random.between(0, std::ssize(allocations_) - 1)].buffer;
    if (other.size() >= size)
      return other.data() + random.between(0, static_cast<int64_t>(other.size() - size));
  }
  Bytes contents = random.bytes(size);
  const auto misalignment = slips() ? random.between(1, 15) : element * random.pick({0, 0, 0, 1});
  Buffer buffer(device_, contents, misalignment);
  return allocations_.emplace_back(Allocation{std::move(buffer), std::move(contents)}).buffer.data();
}

TensorView Fuzzer::view(const TensorLayout& layout) {
  TensorView result{nullptr, spoiled(layout.dtype), spoiled(layout.shape), spoiled(layout.strides)};
  if (!result.present() || slips()) return result;
  // In doubles, which cannot overflow.
  double below = 0;
  double above = 0;
  double steps = 1;
  for (int i = 0; i < std::min(result.shape.rank(), result.strides.rank()); ++i) {
    const double size = std::max(static_cast<double>(result.shape[i]), 1.0);
    (result.strides[i] < 0 ? below : above) += (size - 1) * std::abs(static_cast<double>(result.strides[i]));
    steps *= size;
  }
  const int element = size_of(result.dtype);
  if (std::max(below + above + 1, steps) * element > kMostBytes) {
    backed_ = false;
    // NOLINTNEXTLINE(performance-no-int-to-ptr): far from every other view, and never used
    result.data = reinterpret_cast<void*>(random.between(1, 1 << 16) << 40);
    return result;
  }
  const bool empty = std::ranges::count(result.shape, 0) > 0;
  std::byte* memory = allocate(empty ? 0 : static_cast<size_t>(below + above + 1) * element, element);
  result.data = memory + (empty ? 0 : static_cast<size_t>(below) * element);
  return result;
}

QuantizedView Fuzzer::quantized(const Dims& shape, const Scheme& scheme, DType offset) {
  const QuantizedLayout layout = quantized_layout(shape, scheme);
  return {spoiled(scheme),
          spoiled(shape),
          view(layout.data),
          view(layout.scale),
          view(layout.zero_point),
          view(layout.global_scale),
          view({offset, layout.scale.shape, layout.scale.strides})};
}

std::span<std::byte> Fuzzer::memory(size_t size) {
  if (slips()) size /= 2;
  if (static_cast<double>(size) <= kMostBytes) return {allocate(size, 16), size};
  backed_ = false;
  return {allocate(1, 16), 1};
}

Context Fuzzer::context(size_t workspace_size) {
  const std::span<std::byte> workspace = memory(workspace_size);
  return {.device = backed_ ? device_ : kMissing, .workspace = workspace};
}

::testing::AssertionResult Fuzzer::is_sound(const Status& status) const {
  const StatusCode code = status.code();
  if (code == StatusCode::device_error || (backed_ && code == StatusCode::unavailable))
    return ::testing::AssertionFailure() << status.message();
  if (status.ok() != status.message().empty()) return ::testing::AssertionFailure() << "there is no message";
  for (const auto& [buffer, before] : allocations_) {
    if (buffer.read() != before && !status.ok())
      return ::testing::AssertionFailure() << "a refused call wrote: " << status.message();
  }
  return ::testing::AssertionSuccess();
}

}  // namespace narrowcast::test

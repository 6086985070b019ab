// Quantizes two rows to FP8 and back. On a GPU the calls are the same, with device pointers and a stream.
#include <cmath>
#include <cstdio>
#include <narrowcast/narrowcast.hpp>
#include <vector>

namespace nc = narrowcast;

int main() {
  const std::vector<float> values{0.5F, -1.25F, 3.0F, 7.0F, 100.0F, -20.0F, 0.0F, 42.0F};
  const auto x = nc::TensorView::contiguous(values.data(), nc::DType::fp32, {2, 4});

  const nc::QuantizedLayout layout = nc::quantized_layout(x.shape, nc::presets::fp8_token);
  std::vector<std::byte> codes(layout.data.bytes());
  std::vector<std::byte> scales(layout.scale.bytes());
  const nc::QuantizedView q = layout.view({.data = codes.data(), .scale = scales.data()});

  const nc::Context context{.device = nc::Device::cpu()};
  std::vector<float> restored(values.size());
  nc::Status status = nc::quantize(context, x, q);
  if (status.ok())
    status = nc::dequantize(context, q, nc::TensorView::contiguous(restored.data(), x.dtype, x.shape));
  if (!status.ok()) {
    std::fprintf(stderr, "%s\n", status.message().c_str());
    return 1;
  }

  bool close = true;
  for (size_t i = 0; i < values.size(); ++i) {
    std::printf("%8.3f -> 0x%02X -> %8.3f\n", values[i], std::to_integer<unsigned>(codes[i]), restored[i]);
    close = close && std::abs(restored[i] - values[i]) <= std::abs(values[i]) / 16;
  }
  return close ? 0 : 1;
}

// Quantizes a weight, and multiplies by it. On a GPU the calls are the same, with device pointers, and with a
// stream and a workspace in the context.
#include <cmath>
#include <cstdio>
#include <narrowcast/narrowcast.hpp>
#include <vector>

namespace nc = narrowcast;

namespace {

nc::Status run(const std::vector<float>& values, std::vector<float>& sums) {
  const nc::Context context{.device = nc::Device::cpu()};  // or {nc::Device::gpu(0), stream, workspace}
  const auto weight = nc::TensorView::contiguous(values.data(), nc::DType::fp32, {2, 4});

  const nc::QuantizedLayout layout = nc::quantized_layout(weight.shape, nc::presets::fp8_token);
  std::vector<std::byte> codes(layout.data.bytes());
  std::vector<std::byte> scales(layout.scale.bytes());
  const nc::QuantizedView w = layout.view({.data = codes.data(), .scale = scales.data()});
  NC_RETURN_IF_ERROR(nc::quantize(context, weight, w));

  const std::vector<uint16_t> ones(4, 0x3F80);
  const auto x = nc::TensorView::contiguous(ones.data(), nc::DType::bf16, {1, 4});
  const auto out = nc::TensorView::contiguous(sums.data(), nc::DType::fp32, nc::linear_shape(x, w));

  nc::PrepackedView packed{w.scheme, w.shape};  // worth it where nc::prepack_helps(facts, w.scheme)
  std::vector<std::byte> memory(nc::prepacked_size(packed));
  packed.memory = memory;
  NC_RETURN_IF_ERROR(nc::prepack(context, w, packed));
  return nc::linear(context, x, packed, out, {.activation = nc::Activation::relu});
}

}  // namespace

int main() {
  std::vector<float> sums(2);
  const nc::Status status = run({0.5F, -1.25F, 3.0F, 7.0F, 100.0F, -20.0F, 0.0F, 42.0F}, sums);
  if (!status.ok()) {
    std::fprintf(stderr, "%s\n", status.message().c_str());
    return 1;
  }
  std::printf("The rows sum to %g and %g; unquantized, to 9.25 and 122\n", sums[0], sums[1]);
  return std::abs(sums[0] - 9.25F) < 0.5F && std::abs(sums[1] - 122) < 4 ? 0 : 1;
}

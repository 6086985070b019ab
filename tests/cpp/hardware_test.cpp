// What only a real GPU shows: overlapping launches, graphs, and its own reciprocal.
#include <gmock/gmock.h>

#include "gpu/runtime.hpp"
#include "narrowcast/formats/bits.hpp"
#include "tests/cpp/hardware_kernels.hpp"
#include "tests/cpp/harness.hpp"
#include "tests/cpp/random_cases.hpp"

namespace narrowcast::test {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;

class Hardware : public OnDevice {};

INSTANTIATE_TEST_SUITE_P(Devices, Hardware, ::testing::ValuesIn(gpus()), device_name);

TEST_P(Hardware, TheShortDivisionIsExactForEveryDivisor) {
  const Buffer mismatches(device(), Bytes(4, 0));
  // The middle and both ends of the range in which the kernels use it.
  for (const auto& [divisor, dividend] : {std::pair{1.0F, 1.0F}, {0x1p-72F, 0x1p-97F}, {0x1p99F, 0x1p127F}}) {
    const DivisionCheck args{reinterpret_cast<uint32_t*>(mismatches.data()), formats::bits_of(divisor),
                             formats::bits_of(dividend)};
    require(gpu::launch({.device = device().index,
                         .kernel = division_check_kernel(),
                         .args = &args,
                         .blocks = 1 << 15,
                         .threads = 256}));
    EXPECT_THAT(mismatches.read(), Each(0)) << divisor;
  }
}

// All inputs lie in one buffer, which holds poison until a producer that signals early has written it.
TEST_P(Hardware, InputsThatArriveLateAreSeen) {
  const Dims shape{8, 1024};
  constexpr size_t kScaleAt = 16384;
  constexpr size_t kRowsAt = kScaleAt + 4;
  const Values x = Random(3).values(DType::bf16, element_count(shape), false);
  const Buffer staged(device(), kRowsAt + 4);
  staged.write(x.bytes);
  staged.write(bytes_of(DType::fp32, {0.03F}), kScaleAt);
  staged.write(bytes_of(DType::int32, {5}), kRowsAt);
  const support::gpu::Stream stream = support::gpu::make_stream();

  for (const presets::Named& preset : presets::all_with_zero_points()) {
    for (const bool with_options : {false, true}) {
      const Buffer inputs(device(), staged.size());
      Case call{preset.scheme, shape, x};
      QuantizeOptions options;
      if (with_options) {
        const TensorView scale = TensorView::contiguous(inputs.data() + kScaleAt, DType::fp32, {1});
        options.num_rows = TensorView::contiguous(inputs.data() + kRowsAt, DType::int32, {1});
        call.num_rows = 5;
        if (preset.scheme.two_level()) {
          options.global_scale = scale;
          call.global_scale = 0.03F;
        } else if (preset.scheme.block == Block::tensor()) {
          options.scale = scale;
          call.scale_value = 0.03F;
        }
      }
      const QuantizedLayout layout = quantized_layout(shape, preset.scheme);
      const Buffer data(device(), layout.data.bytes());
      const Buffer scale(device(), layout.scale.bytes());
      const Buffer zero_point(device(), layout.zero_point.bytes());
      const Buffer global_scale(device(), layout.global_scale.bytes());
      const Buffer values(device(), x.bytes.size());
      const Buffer workspace(device(), plan::kPartialsBytes);
      const Context context{device(), stream.get(), workspace.span()};
      const QuantizedView q =
          layout.view({data.data(), scale.data(), zero_point.data(), global_scale.data()});
      const LateCopy args{inputs.data(), staged.data(), static_cast<uint32_t>(staged.size())};

      support::gpu::capture(stream, [&] {
        require(gpu::launch({device().index, stream.get(), late_copy_kernel(), &args, 1, 256}));
        require(quantize(context, TensorView::contiguous(inputs.data(), DType::bf16, shape), q, options));
        require(dequantize(context, q, TensorView::contiguous(values.data(), DType::bf16, shape)));
      })();
      const Result expected = run_quantize(Device::cpu(), call);
      EXPECT_TRUE(same_bytes(
          {preset.scheme, shape, data.read(), scale.read(), zero_point.read(), global_scale.read()},
          expected))
          << call;
      EXPECT_TRUE(same_bytes(values.read(), run_dequantize(Device::cpu(), expected, DType::bf16))) << call;
    }
  }
}

TEST_P(Hardware, AReplayedGraphForgetsTheLastMaximum) {
  const QuantizedLayout layout = quantized_layout({64, 4096}, presets::fp8_tensor);
  const Buffer x(device(), 2 * layout.data.bytes());
  const Buffer data(device(), layout.data.bytes());
  const Buffer scale(device(), 4);
  const Buffer workspace(device(), plan::kPartialsBytes);
  const support::gpu::Stream stream = support::gpu::make_stream();
  const auto replay = support::gpu::capture(stream, [&] {
    require(quantize({device(), stream.get(), workspace.span()},
                     TensorView::contiguous(x.data(), DType::bf16, layout.shape),
                     layout.view({data.data(), scale.data()})));
  });
  for (const float amax : {448.0F, 7.0F}) {
    x.write(bytes_of(DType::bf16, {amax}));
    x.repeat(2);
    replay();
    EXPECT_THAT(floats_of(DType::fp32, scale.read()), ElementsAre(amax / 448));
    EXPECT_THAT(data.read(), Each(0x7E));
  }
}

}  // namespace
}  // namespace narrowcast::test

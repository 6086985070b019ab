// Spoiled arguments to every operation. --gtest_random_seed gives others.
#include <string>

#include "narrowcast/formats/element.hpp"
#include "tests/cpp/fuzzer.hpp"

namespace narrowcast::test {
namespace {

TensorLayout dense(DType dtype, const Dims& shape) { return {dtype, shape, contiguous_strides(shape)}; }
int64_t last_size(const Dims& shape) { return shape.rank() > 0 ? shape.back() : 1; }

Dims with_last_size(Dims shape, int64_t size) {
  if (shape.rank() > 0) shape.back() = size;
  return shape;
}

Activation activation(Fuzzer& f) {
  return f.spoiled(static_cast<Activation>(f.random.between(0, kActivationCount - 1)));
}
DType offset_type(Fuzzer& f) { return f.random.one_in(6) ? f.float_type() : DType::none; }

QuantizeOptions quantize_options(Fuzzer& f, const Dims& shape, const Scheme& scheme) {
  const QuantizedLayout layout = quantized_layout(shape, scheme);
  QuantizeOptions options{.num_rows = f.sometimes(dense(DType::int32, {1}))};
  switch (f.random.between(0, 7)) {
    case 0: options.scale_value = f.spoiled(0.5F); break;
    case 1: options.amax = f.view(f.float_type(), layout.scale.shape); break;
    case 2: options.channel_scale = f.view(f.float_type(), {last_size(shape)}); break;
    case 3:
    case 4:
      options.scale = f.view(layout.scale);
      options.zero_point = f.view(layout.zero_point);
      [[fallthrough]];
    case 5: options.global_scale = f.view(layout.global_scale); break;
    case 6: options.importance = f.view(f.float_type(), {last_size(shape)}); break;
    default: break;
  }
  return options;
}

Status some_quantizer(Fuzzer& f) {
  const Dims shape = f.shape();
  const Scheme scheme = f.random.scheme();
  const DType dtype = f.float_type();
  const QuantizedView q = f.quantized(shape, scheme);
  const QuantizeOptions options = quantize_options(f, shape, scheme);
  if (f.random.one_in(6)) {
    const QuantizedView x = f.quantized(shape, presets::fp8_tensor);
    return quantize(f.context(quantize_workspace_size(x.data, q.scheme)), x, q, options);
  }
  if (f.random.one_in(4)) {
    const auto doubled = static_cast<int64_t>(2 * static_cast<uint64_t>(last_size(shape)));
    const TensorView x = f.view(dtype, with_last_size(shape, doubled));
    const GateOptions gate{activation(f), f.sometimes(dense(dtype, shape))};
    return gated_quantize(f.context(0), x, q, gate, options);
  }
  const TensorView x = f.view(dtype, shape);
  if (!f.random.one_in(3)) return quantize(f.context(quantize_workspace_size(x, q.scheme)), x, q, options);
  const TensorView weight = f.view(dtype, {last_size(shape)});
  const RmsNormOptions norm{f.spoiled(1e-6F), f.spoiled(1.0F), f.sometimes(dense(dtype, shape)),
                            f.sometimes(dense(dtype, shape))};
  return rms_norm_quantize(f.context(0), x, weight, q, norm, options);
}

Status amax_or_cast(Fuzzer& f) {
  const Dims shape = f.shape();
  const Scheme scheme = f.spoiled(f.random.scheme());
  const TensorView x = f.view(f.float_type(), shape);
  if (f.random.one_in(2)) {
    const TensorView out = f.view(quantized_layout(shape, {.block = scheme.block}).scale);
    return amax(f.context(amax_workspace_size(x, scheme.block)), x, scheme.block, out);
  }
  const TensorView out = f.view(quantized_layout(shape, scheme).data);
  return cast(f.context(0), x, scheme.format, out, {.saturate = !f.random.one_in(3)});
}

Status some_rewrite(Fuzzer& f) {
  const Dims shape = f.shape();
  Scheme scheme = f.random.scheme();
  const DType offset = offset_type(f);
  const QuantizedView q = f.quantized(shape, scheme, offset);
  if (f.random.one_in(3)) {
    const TensorView out = f.view(f.float_type(), shape);
    return dequantize(f.context(0), q, out);
  }
  if (f.random.one_in(2)) {
    const QuantizedView out = f.quantized(shape, fnuz_scheme(q.scheme));
    return to_fnuz(f.context(0), q, out);
  }
  scheme.scale_layout = static_cast<ScaleLayout>(f.random.between(0, 5));
  const QuantizedView out = f.quantized(shape, scheme, offset);
  return with_layout(f.context(0), q, out);
}

PrepackedView prepacked(Fuzzer& f, const Dims& shape, const Scheme& scheme, DType offset) {
  PrepackedView view{f.spoiled(scheme), f.spoiled(shape), f.spoiled(offset)};
  view.memory = f.memory(prepacked_size(view));
  return view;
}

Status prepack_or_unpack(Fuzzer& f) {
  const Dims shape = f.shape();
  const Scheme scheme = f.random.scheme();
  const DType offset = offset_type(f);
  const QuantizedView plain = f.quantized(shape, scheme, offset);
  const PrepackedView packed = prepacked(f, shape, scheme, offset);
  const Context context = f.context(0);
  return f.random.one_in(2) ? prepack(context, plain, packed) : unpack(context, packed, plain);
}

Factor factor(Fuzzer& f, const Dims& shape, const Scheme& scheme, int kind) {
  if (kind == 0) return prepacked(f, shape, scheme, DType::none);
  if (kind == 1) return f.view(formats::storage_dtype(scheme.format), shape);
  return f.quantized(shape, scheme, kind == 2 ? DType::fp16 : DType::none);
}

LinearPlan some_plan(Fuzzer& f) {
  const auto size = [&f] { return f.random.pick({0, -1, 16, 32, 64, 128, 256, INT32_MAX}); };
  return {f.spoiled(static_cast<LinearPlan::Kernel>(f.random.between(0, 2))), size(), size(),
          f.random.pick({0, 1, 2, 8, INT32_MIN})};
}

Status some_product(Fuzzer& f) {
  const Dims a_shape = f.shape();
  const Dims w_shape = with_last_size(f.shape(), last_size(a_shape));
  const Scheme scheme = f.random.scheme();
  const auto kind = static_cast<int>(f.random.between(0, 5));
  const Factor a = f.random.one_in(2) ? f.view(f.random.pick({DType::bf16, DType::fp16}), a_shape)
                                      : factor(f, a_shape, scheme, static_cast<int>(f.random.between(1, 9)));
  const Factor w = factor(f, w_shape, scheme, kind);
  const Dims shape = linear_shape(a, w);
  const bool codes = f.random.one_in(4);
  const TensorView out = f.view(codes ? f.random.pick({DType::int8, DType::e4m3}) : f.float_type(), shape);
  const TensorLayout channels = dense(f.float_type(), {last_size(shape)});
  LinearOptions options{.bias = f.sometimes(channels),
                        .activation = activation(f),
                        .scale = f.spoiled(1.0F),
                        .fast_accum = f.random.one_in(4),
                        .out_scale = f.sometimes(codes ? channels : TensorLayout{}),
                        .out_offset_value = f.spoiled(0.0F)};
  if (f.random.one_in(12)) options.plan = some_plan(f);
  const std::optional<Factor> up =
      f.random.one_in(3) ? std::optional(factor(f, w_shape, scheme, kind)) : std::nullopt;

  Context context = f.context(linear_workspace_size(a, w));
  LinearSurvey survey;
  TuningTable table;
  if (survey_linear(context, a, w, up ? &*up : nullptr, out, options, survey).ok())
    table.set(survey.key, f.random.pick({INT64_MIN, int64_t{5}}), INT64_MAX, some_plan(f));
  context.tuning = &table;
  return up ? gated_linear(context, a, w, *up, out, options) : linear(context, a, w, out, options);
}

class Fuzz : public OnDevice {
 protected:
  static void run(Status (*call)(Fuzzer&)) {
    const int rounds = device().is_gpu() ? 300 : 6000;
    int accepted = 0;
    for (int round = 0; round < rounds; ++round) {
      Fuzzer fuzzer(device(), (GTEST_FLAG_GET(random_seed) * 16U + device().index) * 10000U + round);
      const Status status = call(fuzzer);
      ASSERT_TRUE(fuzzer.is_sound(status)) << "round " << round;
      accepted += static_cast<int>(status.ok());
    }
    // Else the cases would not reach both sides of the checks.
    EXPECT_GT(accepted, rounds / 50);
    EXPECT_LT(accepted, rounds * 3 / 4);
  }
};

INSTANTIATE_TEST_SUITE_P(Devices, Fuzz, ::testing::ValuesIn(all_devices()), device_name);

TEST_P(Fuzz, Quantizers) { run(some_quantizer); }
TEST_P(Fuzz, AmaxAndCast) { run(amax_or_cast); }
TEST_P(Fuzz, Rewrites) { run(some_rewrite); }
TEST_P(Fuzz, Prepacking) { run(prepack_or_unpack); }
TEST_P(Fuzz, Products) { run(some_product); }

TEST(PlanNames, ParseToWhatTheyNameOrNotAtAll) {
  Random random(GTEST_FLAG_GET(random_seed));
  int parsed = 0;
  for (int round = 0; round < 20000; ++round) {
    std::string text = random.pick({"narrow:32x64:2", "wide:128x256:1", "portable:64x64:1"});
    do {
      text.replace(random.between(0, std::ssize(text)), random.between(0, 4), random.pick({0, 1, 1, 12}),
                   random.pick({':', 'x', '-', '0', '9', '\0', '\xFF'}));
    } while (random.one_in(2));
    const std::vector<char> unterminated(text.begin(), text.end());
    const std::optional<LinearPlan> plan = parse_plan({unterminated.data(), unterminated.size()});
    if (!plan) continue;
    ++parsed;
    ASSERT_EQ(parse_plan(name(*plan)), plan) << text;
  }
  EXPECT_GT(parsed, 0);
}

}  // namespace
}  // namespace narrowcast::test

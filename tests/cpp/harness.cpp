#include "tests/cpp/harness.hpp"

#include <algorithm>
#include <cstring>
#include <functional>
#include <numeric>

#include "api/geometry.hpp"
#include "narrowcast/formats/scalar.hpp"
#include "tests/cpp/stored.hpp"

namespace narrowcast::test {
namespace {

// Owns the buffers of one call.
class Call {
 public:
  Call(Device device, const Case& call) : device_(device), call_(call) {}

  Context context(size_t workspace_size = 0) {
    // Misaligned, since the library promises to take any address.
    workspace_ = Buffer(device_, workspace_size, 1);
    return {.device = device_, .workspace = workspace_.span(), .choices = &call_.choices};
  }

  TensorView input(const Values& values, TensorLayout layout) {
    if (values.dtype == DType::none) return {};
    layout.dtype = values.dtype;
    if (layout.strides.rank() == 0) layout.strides = contiguous_strides(layout.shape);
    return layout.view(inputs_.emplace_back(device_, values.bytes).data());
  }

  TensorView scalar(DType dtype, std::optional<float> value) {
    return value ? input(Values::of(dtype, {*value}), {.shape = {1}}) : TensorView{};
  }

  std::optional<RowSlots> slots() {
    if (!call_.slots) return std::nullopt;
    Bytes bytes;
    for (const int64_t slot : *call_.slots) {
      for (int i = 0; i < (call_.narrow_slots ? 4 : 8); ++i) bytes.push_back(slot >> (8 * i));
    }
    const void* data = inputs_.emplace_back(device_, bytes).data();
    if (call_.narrow_slots) return RowSlots(static_cast<const int32_t*>(data), {call_.shape[0]});
    return RowSlots(static_cast<const int64_t*>(data), {call_.shape[0]});
  }

  Rows x() const {
    Dims shape = call_.shape;
    if (call_.transposed) {
      const int64_t size = size_of(call_.x.dtype);
      Bytes bytes(call_.x.bytes.size());
      for (int64_t i = 0; i < element_count(shape); ++i)
        std::memcpy(&bytes[(i % shape[1] * shape[0] + i / shape[1]) * size], &call_.x.bytes[i * size], size);
      return {device_, call_.x.dtype, {shape[1], shape[0]}, call_.x_placement, &bytes};
    }
    if (call_.gate) shape.back() *= 2;
    return {device_, call_.x.dtype, shape, call_.x_placement, &call_.x.bytes};
  }

 private:
  Device device_;
  const Case& call_;
  std::vector<Buffer> inputs_;
  Buffer workspace_;
};

Result run_fused(Device device, const Case& call, Call& owner, const TensorView& x, const Stored& q,
                 const QuantizeOptions& options) {
  const bool adds = call.residual.dtype != DType::none;
  const Rows y(device, x.dtype, call.shape, call.x_placement);
  const Rows residual(device, x.dtype, call.shape, call.x_placement, adds ? &call.residual.bytes : nullptr);
  const TensorView y_out = call.keeps_y ? y.view() : TensorView{};
  const RmsNormOptions norm{call.eps, call.weight_offset, adds ? residual.view() : TensorView{}, y_out};
  const TensorView weight = owner.input(call.norm_weight, {.shape = {call.shape.back()}});
  require(call.gate ? gated_quantize(owner.context(), x, q.view(), {*call.gate, y_out, call.swiglu}, options)
                    : rms_norm_quantize(owner.context(), x, weight, q.view(), norm, options));
  Result result = q.read();
  result.y = y.read();
  result.residual = residual.read();
  return result;
}

Format format_of(DType fp8) {
  if (fp8 == DType::e4m3) return Format::e4m3;
  return fp8 == DType::e5m2 ? Format::e5m2 : Format::e4m3fnuz;
}

}  // namespace

int64_t element_count(const Dims& shape) {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
}

Bytes bytes_of(DType dtype, const std::vector<float>& values) {
  Bytes bytes;
  for (const float value : values) {
    const uint32_t bits =
        dtype == DType::int32 ? static_cast<int32_t>(value) : formats::from_float(dtype, value);
    for (int i = 0; i < size_of(dtype); ++i) bytes.push_back(bits >> (8 * i));
  }
  return bytes;
}

std::vector<float> floats_of(DType dtype, const Bytes& bytes) {
  std::vector<float> values;
  for (size_t i = 0; i < bytes.size(); i += size_of(dtype)) {
    uint32_t bits = 0;
    std::memcpy(&bits, &bytes[i], size_of(dtype));
    values.push_back(formats::to_float(dtype, bits));
  }
  return values;
}

std::vector<float> Result::scales() const {
  return floats_of(formats::scale_dtype(scheme.scale_format), scale);
}

std::ostream& operator<<(std::ostream& stream, const Case& call) {
  const Scheme& scheme = call.scheme;
  stream << name(call.x.dtype) << " [";
  for (const int64_t size : call.shape) stream << ' ' << size;
  stream << " ] to " << name(scheme.format) << " (" << scheme.block.rows << ", " << scheme.block.columns
         << ") " << name(scheme.scale_format) << " pow2 " << name(scheme.pow2) << ' '
         << name(scheme.scale_layout);
  const auto flag = [&](bool set, const char* text) { stream << (set ? text : ""); };
  flag(scheme.zero_point, " zero_point");
  flag(call.scale.dtype != DType::none || call.scale_value, " static");
  flag(call.amax.dtype != DType::none, " amax");
  flag(call.channel_scale.dtype != DType::none, " channel_scale");
  flag(call.num_rows.has_value(), " num_rows");
  flag(call.importance.dtype != DType::none, " importance");
  flag(call.transposed, " transposed");
  flag(call.slots.has_value(), " rows");
  flag(call.gate.has_value(), " gate");
  flag(call.norm_weight.dtype != DType::none, " norm");
  flag(call.residual.dtype != DType::none, " residual");
  flag(call.choices.general, " general");
  return stream << " width " << call.choices.width << " packs " << call.choices.packs << " threads "
                << call.choices.threads;
}

::testing::AssertionResult same_bytes(const Bytes& actual, const Bytes& expected) {
  if (actual == expected) return ::testing::AssertionSuccess();
  if (actual.size() != expected.size()) {
    return ::testing::AssertionFailure() << actual.size() << " bytes, not " << expected.size();
  }
  const auto [got, wanted] = std::ranges::mismatch(actual, expected);
  return ::testing::AssertionFailure()
         << "byte " << got - actual.begin() << " is " << int{*got} << ", not " << int{*wanted};
}

::testing::AssertionResult same_bytes(const Result& actual, const Result& expected) {
  if (auto same = same_bytes(actual.global_scale, expected.global_scale); !same)
    return same << " in global_scale";
  if (auto same = same_bytes(actual.scale, expected.scale); !same) return same << " in scale";
  if (auto same = same_bytes(actual.zero_point, expected.zero_point); !same) return same << " in zero_point";
  if (auto same = same_bytes(actual.offset.bytes, expected.offset.bytes); !same) return same << " in offset";
  return same_bytes(actual.data, expected.data) << " in data";
}

Result run_quantize(Device device, const Case& call) {
  require(validate(call.shape, call.scheme));
  Call owner(device, call);
  const Rows x = owner.x();
  Dims out_shape = call.shape;
  if (call.slots) out_shape[0] = call.slot_count;
  const Stored q(device, {call.scheme, out_shape}, call.code_placement, true);
  const int64_t columns = call.shape.back();
  const bool for_each_matrix = std::ssize(call.importance.bytes) > columns * size_of(call.importance.dtype);
  const Scheme amax_scheme{.block = call.scheme.two_level() ? Block::tensor() : call.scheme.block};
  const QuantizeOptions options{
      .scale = owner.input(call.scale, q.layout().scale),
      .zero_point = owner.input(call.zero_point, q.layout().scale),
      .global_scale = owner.scalar(DType::fp32, call.global_scale),
      .scale_value = call.scale_value,
      .amax = owner.input(call.amax, quantized_layout(call.shape, amax_scheme).scale),
      .channel_scale = owner.input(call.channel_scale, {.shape = {columns}}),
      .num_rows = owner.scalar(DType::int32, call.num_rows),
      .importance = owner.input(call.importance,
                                {.shape = for_each_matrix ? Dims{call.shape[0], columns} : Dims{columns}}),
      .rows = owner.slots(),
  };
  if (call.gate || call.norm_weight.dtype != DType::none)
    return run_fused(device, call, owner, x.view(), q, options);
  const Context context = owner.context(quantize_workspace_size(x.view(), call.scheme));
  if (call.x_scale) {
    const QuantizedView fp8{
        {.format = format_of(call.x.dtype)}, call.shape, x.view(), owner.scalar(DType::fp32, call.x_scale)};
    require(quantize(context, fp8, q.view(), options));
  } else {
    require(quantize(context, call.transposed ? api::transposed(x.view()) : x.view(), q.view(), options));
  }
  return q.read();
}

::testing::AssertionResult quantizes_its_y(Device device, Case call) {
  const Result fused = run_quantize(device, call);
  Case plain = call;
  plain.x.bytes = fused.y;
  plain.gate = {};
  plain.norm_weight = {};
  const Result expected = run_quantize(Device::cpu(), plain);
  if (auto same = same_bytes(fused, expected); !same) return same << " for " << call;
  call.keeps_y = false;
  return same_bytes(run_quantize(device, call), expected) << " without y, for " << call;
}

Bytes run_amax(Device device, const Case& call) {
  Call owner(device, call);
  const Rows x = owner.x();
  const Block block = call.scheme.block;
  const TensorLayout layout = quantized_layout(call.shape, {.block = block}).scale;
  const Buffer out(device, layout.bytes());
  require(
      amax(owner.context(amax_workspace_size(x.view(), block)), x.view(), block, layout.view(out.data())));
  return out.read();
}

Bytes run_cast(Device device, const Case& call, bool saturate) {
  const Rows x = Call(device, call).x();
  const TensorLayout layout = quantized_layout(call.shape, {.format = call.scheme.format}).data;
  const Rows out(device, layout.dtype, layout.shape, call.code_placement);
  require(cast({.device = device, .choices = &call.choices}, x.view(), call.scheme.format, out.view(),
               {saturate}));
  return out.read();
}

Bytes run_dequantize(Device device, const Result& q, DType dtype, const Case& placed) {
  const Stored in(device, q, placed.code_placement, false);
  const Rows out(device, dtype, q.shape, placed.x_placement);
  require(dequantize({.device = device, .choices = &placed.choices}, in.view(), out.view()));
  return out.read();
}

Result run_with_layout(Device device, const Result& q, ScaleLayout layout, const Case& placed) {
  Result target = q;
  target.scheme.scale_layout = layout;
  const Stored from(device, q, {}, false);
  const Stored to(device, target, {}, true);
  require(with_layout({.device = device, .choices = &placed.choices}, from.view(), to.view()));
  Result result = to.read();
  result.data = q.data;
  result.global_scale = q.global_scale;
  return result;
}

Result run_to_fnuz(Device device, const Result& q, const Case& placed) {
  const Stored from(device, q, placed.code_placement, false);
  const Stored to(device, {fnuz_scheme(q.scheme), q.shape}, placed.x_placement, true);
  require(to_fnuz({.device = device, .choices = &placed.choices}, from.view(), to.view()));
  return to.read();
}

void OnDevice::SetUp() {
  if (!device().is_gpu()) return;
  DeviceFacts facts;
  const Status status = gpu_facts(device().index, facts);
  if (gpu_count() == 0) GTEST_SKIP() << status.message();
  ASSERT_TRUE(status.ok()) << status.message();
}

std::vector<Device> gpus() {
  std::vector<Device> devices(std::max(gpu_count(), 1));
  for (size_t index = 0; index < devices.size(); ++index)
    devices[index] = Device::gpu(static_cast<int>(index));
  return devices;
}

std::vector<Device> all_devices() {
  std::vector<Device> devices = gpus();
  devices.insert(devices.begin(), Device::cpu());
  return devices;
}

std::string device_name(const ::testing::TestParamInfo<Device>& info) {
  if (!info.param.is_gpu()) return "cpu";
  DeviceFacts facts;
  const std::string gpu = "gpu" + std::to_string(info.param.index);
  return gpu_facts(info.param.index, facts).ok() ? gpu + "_" + facts.architecture : gpu;
}

}  // namespace narrowcast::test

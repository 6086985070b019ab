#include "bench/product_workload.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#include "matmul/run.hpp"
#include "narrowcast/formats/element.hpp"
#include "narrowcast/formats/scalar.hpp"

namespace narrowcast::bench {
namespace {

using support::Buffer;
using support::Bytes;
using support::require;

constexpr double kChainOperations = 4e12;

size_t copies_on(Device device, int64_t bytes) { return device.is_gpu() ? Rotation::copies_for(bytes) : 1; }

bool prepacks(Device device, const Product& product) {
  DeviceFacts facts;
  return !product.a && device.is_gpu() && gpu_facts(device.index, facts).ok() &&
         prepack_helps(facts, product.w);
}

Buffer normal_buffer(Device device, DType dtype, int64_t first, int64_t count) {
  Buffer buffer(device, count * size_of(dtype));
  fill_with_normal_values(buffer, dtype, first);
  return buffer;
}

}  // namespace

ProductWorkload::Operand::Operand(Device device, const std::optional<Scheme>& scheme, DType dtype,
                                  int64_t first_row, int64_t rows, int64_t columns, size_t copies,
                                  bool prepacked) {
  const Dims shape{rows, columns};
  require(validate(shape, scheme.value_or(Scheme{})));
  layout_ = scheme ? quantized_layout(shape, *scheme) : QuantizedLayout{.data = {dtype, shape, {columns, 1}}};
  codes_ = Rotation(device, layout_.data.bytes(), copies);
  const Buffer values = normal_buffer(device, dtype, first_row * columns, rows * columns);
  if (scheme) {
    scales_ = Rotation(device, layout_.scale.bytes(), copies);
    global_scale_ = Buffer(device, sizeof(float));
    // A given amax makes a slice's codes those of the whole.
    const float amax = 5;
    const Buffer given(device, {reinterpret_cast<const uint8_t*>(&amax), sizeof(amax)});
    QuantizeOptions options;
    if (scheme->block == Block::tensor() || scheme->two_level())
      options.amax = TensorView::contiguous(given.data(), DType::fp32, {1});
    require(
        quantize({.device = device}, TensorView::contiguous(values.data(), dtype, shape), view(0), options));
    scales_.repeat_first();
  } else {
    codes_.buffer.write(values.read());
  }
  codes_.repeat_first();
  if (!prepacked) return;
  packed_ = PrepackedView{layout_.scheme, shape};
  const size_t bytes = prepacked_size(*packed_);
  Rotation memory(device, bytes, copies);
  packed_->memory = {static_cast<std::byte*>(memory.at(0)), bytes};
  require(prepack({.device = device}, view(0), *packed_));
  memory.repeat_first();
  codes_ = std::move(memory);
}

QuantizedView ProductWorkload::Operand::view(size_t call) const {
  return layout_.view(
      {.data = codes_.at(call), .scale = scales_.at(call), .global_scale = global_scale_.data()});
}

Factor ProductWorkload::Operand::at(size_t call) const {
  if (std::optional<PrepackedView> copy = packed_) {
    copy->memory = {static_cast<std::byte*>(codes_.at(call)), copy->memory.size()};
    return *copy;
  }
  return layout_.scale.dtype == DType::none ? Factor(layout_.data.view(codes_.at(call))) : Factor(view(call));
}

ProductWorkload::ProductWorkload(Device device, Product product, ProductShape shape)
    : ProductWorkload(device, std::move(product), shape, 0, 0) {}

ProductWorkload::ProductWorkload(Device device, Product product, ProductShape shape, int64_t first_m,
                                 int64_t first_n)
    : device_(device),
      product_(std::move(product)),
      shape_(shape),
      a_(device, product_.a, product_.dtype, first_m, shape.m, shape.k, copies_on(device, shape.m * shape.k)),
      w_(device, product_.w, product_.dtype, first_n + 77777, shape.n, shape.k,
         copies_on(device, shape.n * shape.k * formats::code_bits(product_.w.format) / 8 + 1),
         prepacks(device, product_)),
      out_(device, shape.m * shape.n * size_of(product_.out_dtype()),
           copies_on(device, shape.m * shape.n * 2)),
      bias_(normal_buffer(device, DType::bf16, first_n, shape.n)) {
  if (device.is_gpu()) stream_ = support::gpu::make_stream();
}

TensorView ProductWorkload::out(size_t call) const {
  return TensorView::contiguous(out_.at(call), product_.out_dtype(), {shape_.m, shape_.n});
}

LinearOptions ProductWorkload::options(const std::optional<LinearPlan>& plan) const {
  LinearOptions options{.fast_accum = product_.fast_accum, .plan = plan};
  options.activation = product_.activation.value_or(product_.gated ? Activation::silu : Activation::identity);
  if (product_.activation) options.bias = TensorView::contiguous(bias_.data(), DType::bf16, {shape_.n});
  if (product_.gated) options.out_scale_value = static_cast<float>(shape_.k) / 20;
  return options;
}

void ProductWorkload::run(const std::optional<LinearPlan>& plan, const plan::Choices& choices,
                          size_t call) const {
  const Context context{.device = device_, .stream = stream_.get(), .choices = &choices};
  require(product_.gated ? gated_linear(context, a_.at(call), w_.at(2 * call), w_.at(2 * call + 1), out(call),
                                        options(plan))
                         : linear(context, a_.at(call), w_.at(call), out(call), options(plan)));
}

std::vector<LinearPlan> ProductWorkload::plans(Device device, const Product& product, ProductShape shape) {
  const problem::Linear problem = product.made_up(shape, prepacks(device, product)).problem();
  LinearSurvey survey;
  if (device.is_gpu()) require(matmul::survey({.device = device}, problem, survey));
  return survey.plans;
}

std::vector<float> ProductWorkload::read_corner(int64_t first_m, int64_t first_n) const {
  const DType dtype = product_.out_dtype();
  const int64_t size = size_of(dtype);
  const Bytes bytes = out_.buffer.read(first_m * shape_.n * size, (shape_.m - first_m) * shape_.n * size);
  std::vector<float> values;
  for (int64_t row = 0; row < shape_.m - first_m; ++row) {
    for (int64_t column = first_n; column < shape_.n; ++column) {
      uint32_t bits = 0;
      std::memcpy(&bits, &bytes[(row * shape_.n + column) * size], size);
      values.push_back(formats::to_float(dtype, bits));
    }
  }
  return values;
}

void ProductWorkload::check(const std::optional<LinearPlan>& plan, const plan::Choices& choices) {
  // The weight's corner starts on a scale tile.
  const int64_t first_m = std::max<int64_t>(shape_.m - 16, 0);
  const int64_t first_n = (shape_.n - 1) / 128 * 128;
  if (expected_.empty()) {
    const ProductWorkload corner(Device::cpu(), product_, {shape_.m - first_m, shape_.n - first_n, shape_.k},
                                 first_m, first_n);
    corner.run({}, {}, 0);
    expected_ = corner.read_corner(0, 0);
  }
  const size_t row_bytes = shape_.n * size_of(product_.out_dtype());
  out_.buffer.poison(first_m * row_bytes, (shape_.m - first_m) * row_bytes);
  run(plan, choices, 0);
  const std::vector<float> actual = read_corner(first_m, first_n);
  double error = 0;
  double norm = 0;
  for (size_t i = 0; i < actual.size(); ++i) {
    error += std::pow(actual[i] - expected_[i], 2);
    norm += std::pow(expected_[i], 2);
  }
  if (!(std::sqrt(error) <= (product_.gated ? 0.03 : 0.006) * std::sqrt(norm)))
    throw std::runtime_error("the result differs from the reference's by " +
                             std::to_string(std::sqrt(error / norm)));
}

double ProductWorkload::time(const std::optional<LinearPlan>& plan, const plan::Choices& choices) const {
  const double calls = device_.is_gpu() ? std::clamp(kChainOperations / operations(), 4.0, 128.0) : 1;
  return median_time(stream_, static_cast<size_t>(calls), [&](size_t call) { run(plan, choices, call); });
}

double ProductWorkload::operations() const {
  return (product_.gated ? 4.0 : 2.0) * static_cast<double>(shape_.m * shape_.n) *
         static_cast<double>(shape_.k);
}

size_t ProductWorkload::bytes_moved() const {
  return a_.bytes() + w_.bytes() * (product_.gated ? 2 : 1) +
         shape_.m * shape_.n * size_of(product_.out_dtype());
}

}  // namespace narrowcast::bench

#include "bench/product_workload.hpp"

#include <algorithm>
#include <utility>

#include "bench/comparison.hpp"
#include "matmul/run.hpp"
#include "narrowcast/formats/element.hpp"
#include "narrowcast/formats/scalar.hpp"

namespace narrowcast::bench {
namespace {

using support::Bytes;
using support::require;

constexpr double kChainOperations = 4e12;

size_t copies_on(Device device, int64_t bytes) { return device.is_gpu() ? Rotation::copies_for(bytes) : 1; }

}  // namespace

ProductWorkload::ProductWorkload(Device device, Product product, ProductShape shape)
    : ProductWorkload(device, std::move(product), shape, 0, 0) {}

ProductWorkload::ProductWorkload(Device device, Product product, ProductShape shape, int64_t first_m,
                                 int64_t first_n)
    : device_(device),
      product_(std::move(product)),
      shape_(shape),
      a_(device, product_.a, product_.dtype, {shape.m, shape.k}, first_m,
         copies_on(device, shape.m * shape.k)),
      w_(device, product_.w, product_.dtype, {shape.n, shape.k}, first_n + 77777,
         copies_on(device, shape.n * shape.k * formats::code_bits(product_.w.format) / 8 + 1),
         prepacks(device, product_)),
      out_(device, shape.m * shape.n * size_of(product_.out_dtype()),
           copies_on(device, shape.m * shape.n * 2)),
      bias_(normal_buffer(device, DType::bf16, first_n, {shape.n})) {
  if (!device.is_gpu()) return;
  stream_ = support::gpu::make_stream();
  workspace_ = support::Buffer(device, matmul::kMaxWorkspace);
}

TensorView ProductWorkload::out(size_t call) const {
  return TensorView::contiguous(out_.at(call), product_.out_dtype(), {shape_.m, shape_.n});
}

LinearOptions ProductWorkload::options(const std::optional<LinearPlan>& plan) const {
  LinearOptions options{
      .fast_accum = product_.fast_accum, .plan = plan, .batch_invariant = product_.batch_invariant};
  options.activation = product_.activation.value_or(product_.gated ? Activation::silu : Activation::identity);
  if (product_.activation) options.bias = TensorView::contiguous(bias_.data(), DType::bf16, {shape_.n});
  if (product_.gated) options.out_scale_value = static_cast<float>(shape_.k) / 20;
  return options;
}

void ProductWorkload::run(const std::optional<LinearPlan>& plan, const plan::Choices& choices,
                          size_t call) const {
  const Context context{
      .device = device_, .stream = stream_.get(), .workspace = workspace_.span(), .choices = &choices};
  require(product_.gated ? gated_linear(context, a_.at(call), w_.at(2 * call), w_.at(2 * call + 1), out(call),
                                        options(plan))
                         : linear(context, a_.at(call), w_.at(call), out(call), options(plan)));
}

std::vector<LinearPlan> ProductWorkload::plans(Device device, const Product& product, ProductShape shape) {
  const problem::Linear problem = product.made_up(shape, prepacks(device, product)).problem();
  LinearSurvey survey;
  if (!device.is_gpu()) return {};
  const support::Buffer workspace(device, matmul::kMaxWorkspace);
  require(matmul::survey({.device = device, .workspace = workspace.span()}, problem, survey));
  return survey.plans;
}

std::vector<float> ProductWorkload::read_corner(int64_t first_m, int64_t first_n) const {
  const DType dtype = product_.out_dtype();
  const int64_t size = size_of(dtype);
  const Bytes bytes = out_.buffer.read(first_m * shape_.n * size, (shape_.m - first_m) * shape_.n * size);
  std::vector<float> values;
  for (int64_t row = 0; row < shape_.m - first_m; ++row)
    append_floats(dtype,
                  std::span(bytes).subspan((row * shape_.n + first_n) * size, (shape_.n - first_n) * size),
                  values);
  return values;
}

void ProductWorkload::check(const std::optional<LinearPlan>& plan, const plan::Choices& choices) {
  const int64_t first_m = std::max<int64_t>(shape_.m - 16, 0);
  const int64_t first_n = corner_of(shape_.n);
  if (expected_.empty()) {
    const ProductWorkload corner(Device::cpu(), product_, {shape_.m - first_m, shape_.n - first_n, shape_.k},
                                 first_m, first_n);
    corner.run({}, {}, 0);
    expected_ = corner.read_corner(0, 0);
  }
  const size_t row_bytes = shape_.n * size_of(product_.out_dtype());
  out_.buffer.poison(first_m * row_bytes, (shape_.m - first_m) * row_bytes);
  run(plan, choices, 0);
  require_close(read_corner(first_m, first_n), expected_, product_.gated ? 0.03 : 0.006);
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

#include "bench/expert_workload.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <random>
#include <set>
#include <utility>

#include "bench/comparison.hpp"

namespace narrowcast::bench {
namespace {

using support::Buffer;
using support::buffer_of;
using support::Bytes;
using support::require;

// Each weight starts at a row of its own among the normal values.
constexpr int64_t kGateRow = 11111;
constexpr int64_t kUpRow = 44444;
constexpr int64_t kDownRow = 77777;

// The weights have a deviation of 1, so small tokens keep the sums within fp16's range.
Buffer make_tokens(Device device, DType dtype, const ExpertShape& shape) {
  std::vector<float> normal;
  append_floats(DType::fp32, normal_values(DType::fp32), normal);
  normal.resize(std::min<size_t>(normal.size(), shape.tokens * shape.hidden));
  Bytes pattern;
  for (const float value : normal) {
    const uint32_t bits = formats::from_float(dtype, value / std::sqrt(static_cast<float>(shape.hidden)));
    for (int byte = 0; byte < size_of(dtype); ++byte) pattern.push_back(bits >> (8 * byte));
  }
  Buffer tokens(device, shape.tokens * shape.hidden * size_of(dtype));
  tokens.write(pattern);
  tokens.repeat(pattern.size());
  return tokens;
}

Operand make_weight(Device device, const Product& product, const Dims& shape, int64_t first_row) {
  return {device, product.w, product.dtype, shape, first_row, 1, prepacks(device, product)};
}

float slot_weight(int64_t slot) { return 0.25F + static_cast<float>(slot % 7) / 16; }

}  // namespace

ExpertWorkload::Routing::Routing(Device device, const ExpertShape& shape, std::vector<int32_t> choices)
    : experts(std::move(choices)),
      ids(buffer_of(device, experts)),
      sorted(device, 2 * (shape.experts + shape.slots()) * sizeof(int32_t)) {
  const auto part = [&](int64_t first, const Dims& dims) {
    return TensorView::contiguous(sorted.data() + first * sizeof(int32_t), DType::int32, dims);
  };
  segments = {.starts = part(2 * shape.slots(), {shape.experts}),
              .counts = part(2 * shape.slots() + shape.experts, {shape.experts}),
              .sources = part(shape.slots(), {shape.slots()}),
              .slot_rows = part(0, {shape.tokens, shape.k})};
}

ExpertWorkload::ExpertWorkload(Device device, Product product, ExpertShape shape)
    : device_(device),
      product_(std::move(product)),
      shape_(shape),
      gate_(make_weight(device, product_, {shape.experts, shape.intermediate, shape.hidden}, kGateRow)),
      up_(make_weight(device, product_, {shape.experts, shape.intermediate, shape.hidden}, kUpRow)),
      down_(make_weight(device, product_, {shape.experts, shape.hidden, shape.intermediate}, kDownRow)),
      x_(make_tokens(device, product_.dtype, shape)),
      hidden_(device, shape.slots() * shape.intermediate * size_of(product_.dtype)),
      rows_(device, shape.slots() * shape.hidden * size_of(product_.dtype)),
      out_(device, x_.size()),
      input_(device, product_.a, product_.dtype, {shape.tokens, shape.hidden}, x_) {
  if (device.is_gpu()) stream_ = support::gpu::make_stream();
  std::vector<float> weights(shape.slots());
  for (int64_t slot = 0; slot < shape.slots(); ++slot) weights[slot] = slot_weight(slot);
  weights_ = buffer_of(device, weights);
  draw_routings();
  workspace_ = Buffer(device, experts_workspace_size(view(x_, shape.hidden), ids(0), layer()));
  work_out_expected();
}

void ExpertWorkload::draw_routings() {
  std::mt19937 engine(1);
  std::vector<int32_t> deck(shape_.experts);
  std::iota(deck.begin(), deck.end(), 0);
  // At one token, a call shares no expert with the next, which would find it in cache.
  const int64_t count = shape_.tokens == 1 ? std::min<int64_t>(shape_.experts / shape_.k, 32) : 4;
  for (int64_t call = 0; call < count; ++call) {
    std::vector<int32_t> choices;
    for (int64_t token = 0; token < shape_.tokens; ++token) {
      if (shape_.tokens > 1 || call == 0) std::ranges::shuffle(deck, engine);
      const auto first = deck.begin() + (shape_.tokens == 1 ? call * shape_.k : 0);
      choices.insert(choices.end(), first, first + shape_.k);
    }
    const Routing& routing = routings_.emplace_back(device_, shape_, std::move(choices));
    require(sort_by_expert({.device = device_, .stream = stream_.get()}, ids(call), routing.segments));
  }
}

// The reference would take minutes over whole experts. So the second product's starts from the device's
// hidden values, of which a sample is checked in turn.
void ExpertWorkload::work_out_expected() {
  run(Part::up, {}, {}, 0);
  auto& [layer, up, down] = expected_;
  for (const int64_t token : std::set<int64_t>{0, shape_.tokens - 1}) {
    std::vector<float> sums(shape_.hidden - corner_of(shape_.hidden));
    for (int64_t slot = token * shape_.k; slot < (token + 1) * shape_.k; ++slot) {
      int32_t row = 0;
      std::memcpy(&row, routings_[0].sorted.read(slot * sizeof(row), sizeof(row)).data(), sizeof(row));
      if (row < 0 || row >= shape_.slots()) throw std::runtime_error("the sort gave a slot no row");
      const Sample& sample = samples_.emplace_back(Sample{token, routings_[0].experts[slot], row});
      std::ranges::copy(by_reference(Part::up, sample), std::back_inserter(up));
      const std::vector<float> values = by_reference(Part::down, sample);
      std::ranges::copy(values, std::back_inserter(down));
      for (size_t i = 0; i < sums.size(); ++i) sums[i] += slot_weight(slot) * values[i];
    }
    std::ranges::copy(sums, std::back_inserter(layer));
  }
  down_input_ = std::make_unique<Operand>(device_, product_.a, product_.dtype,
                                          Dims{shape_.slots(), shape_.intermediate}, hidden_);
  check(Part::up, {}, {});
}

std::vector<float> ExpertWorkload::by_reference(Part part, const Sample& sample) const {
  const bool first = part == Part::up;
  const int64_t n = first ? shape_.intermediate : shape_.hidden;
  const int64_t k = first ? shape_.hidden : shape_.intermediate;
  const int64_t bytes = k * size_of(product_.dtype);
  const Device cpu = Device::cpu();
  const Buffer row(cpu,
                   first ? x_.read(sample.token * bytes, bytes) : hidden_.read(sample.row * bytes, bytes));
  const Operand a(cpu, product_.a, product_.dtype, {1, k}, row);
  const int64_t channels = n - corner_of(n);
  const auto corner = [&](int64_t first_row) {
    return make_weight(cpu, product_, {channels, k}, first_row + sample.expert * n + corner_of(n));
  };
  std::vector<float> values(channels);
  const TensorView out = TensorView::contiguous(values.data(), DType::fp32, {1, channels});
  require(first ? gated_linear({.device = cpu}, a.at(0), corner(kGateRow).at(0), corner(kUpRow).at(0), out)
                : linear({.device = cpu}, a.at(0), corner(kDownRow).at(0), out));
  return values;
}

std::vector<float> ExpertWorkload::read_samples(Part part) const {
  const int64_t n = part == Part::up ? shape_.intermediate : shape_.hidden;
  const int64_t size = size_of(product_.dtype);
  std::vector<float> values;
  for (size_t i = 0; i < samples_.size(); i += part == Part::layer ? shape_.k : 1) {
    const int64_t row = part == Part::layer ? samples_[i].token : samples_[i].row;
    append_floats(product_.dtype,
                  output(part).read((row * n + corner_of(n)) * size, (n - corner_of(n)) * size), values);
  }
  return values;
}

ExpertLayer ExpertWorkload::layer() const {
  return {.w_gate = gate_.at(0),
          .w_up = up_.at(0),
          .w_down = down_.at(0),
          .input = {product_.a},
          .down_input = {product_.a}};
}

ExpertIds ExpertWorkload::ids(size_t call) const {
  const auto* data = reinterpret_cast<const int32_t*>(routings_[call % routings_.size()].ids.data());
  return {data, shape_.tokens, shape_.k};
}

TensorView ExpertWorkload::view(const Buffer& buffer, int64_t columns) const {
  const int64_t rows = static_cast<int64_t>(buffer.size()) / size_of(product_.dtype) / columns;
  return TensorView::contiguous(buffer.data(), product_.dtype, {rows, columns});
}

const Buffer& ExpertWorkload::output(Part part) const {
  if (part == Part::layer) return out_;
  return part == Part::up ? hidden_ : rows_;
}

void ExpertWorkload::run(Part part, const std::optional<LinearPlan>& plan, const plan::Choices& choices,
                         size_t call) const {
  const Context context{
      .device = device_, .stream = stream_.get(), .workspace = workspace_.span(), .choices = &choices};
  const SegmentsView& segments = routings_[call % routings_.size()].segments;
  if (part == Part::layer) {
    const auto weights = TensorView::contiguous(weights_.data(), DType::fp32, {shape_.tokens, shape_.k});
    require(
        experts(context, view(x_, shape_.hidden), ids(call), weights, layer(), view(out_, shape_.hidden)));
  } else if (part == Part::up) {
    require(grouped_gated_linear(context, input_.at(0), gate_.at(0), up_.at(0), segments,
                                 view(hidden_, shape_.intermediate),
                                 {.activation = Activation::silu, .plan = plan}));
  } else {
    require(grouped_linear(context, down_input_->at(0), down_.at(0), segments.without_sources(),
                           view(rows_, shape_.hidden), {.plan = plan}));
  }
}

std::vector<LinearPlan> ExpertWorkload::plans(Part part) const {
  const Context context{.device = device_};
  const SegmentsView& segments = routings_[0].segments;
  const Factor up = up_.at(0);
  LinearSurvey survey;
  require(part == Part::up
              ? survey_grouped_linear(context, input_.at(0), gate_.at(0), &up, segments,
                                      view(hidden_, shape_.intermediate), {}, survey)
              : survey_grouped_linear(context, down_input_->at(0), down_.at(0), nullptr,
                                      segments.without_sources(), view(rows_, shape_.hidden), {}, survey));
  return survey.plans;
}

void ExpertWorkload::check(Part part, const std::optional<LinearPlan>& plan,
                           const plan::Choices& choices) const {
  output(part).poison(0, output(part).size());
  run(part, plan, choices, 0);
  // The layer's first product may round otherwise, which moves some codes of the second one's input.
  const double limit = part == Part::layer && product_.a ? 0.04 : 0.01;
  require_close(read_samples(part), expected_[static_cast<size_t>(part)], limit);
}

double ExpertWorkload::time(Part part, const std::optional<LinearPlan>& plan,
                            const plan::Choices& choices) const {
  const auto calls = formats::round_up(shape_.tokens == 1 ? 16 : 4, std::ssize(routings_));
  return median_time(stream_, device_.is_gpu() ? calls : 1,
                     [&](size_t call) { run(part, plan, choices, call); });
}

double ExpertWorkload::operations(Part part) const {
  const int matrices = (part == Part::down ? 0 : 2) + (part == Part::up ? 0 : 1);
  return 2.0 * matrices * static_cast<double>(shape_.slots()) *
         static_cast<double>(shape_.hidden * shape_.intermediate);
}

double ExpertWorkload::bytes_moved(Part part) const {
  size_t chosen = 0;
  for (const Routing& routing : routings_)
    chosen += std::set(routing.experts.begin(), routing.experts.end()).size();
  const size_t bytes = (part == Part::down ? 0 : 2 * up_.bytes()) + (part == Part::up ? 0 : down_.bytes());
  return static_cast<double>(bytes * chosen) / static_cast<double>(routings_.size() * shape_.experts);
}

}  // namespace narrowcast::bench

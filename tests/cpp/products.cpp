#include "tests/cpp/products.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "api/geometry.hpp"
#include "api/linear_problem.hpp"
#include "api/message.hpp"
#include "matmul/family.hpp"
#include "narrowcast/formats/scalar.hpp"

namespace narrowcast::test {
namespace {

Bytes codes_of(Format format, const Dims& shape, const CellValues& values) {
  const int64_t columns = shape.back();
  const int64_t rows = columns == 0 ? 0 : element_count(shape) / columns;
  const int64_t row_bytes = formats::code_bytes(format, columns);
  const int bits = formats::code_bits(format);
  Bytes bytes(rows * row_bytes);
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = 0; column < columns; ++column) {
      bytes[row * row_bytes + column * bits / 8] |= formats::encode(format, values(row, column))
                                                    << (column * bits % 8);
    }
  }
  return bytes;
}

Bytes laid_out(DType dtype, const Result& q, const CellValues& values) {
  const formats::ScaleGrid grid = api::Geometry(q.shape, q.scheme).scale_grid;
  const TensorLayout layout = quantized_layout(q.shape, q.scheme).scale;
  std::vector<float> cells(layout.bytes() / size_of(layout.dtype), 1);
  for (uint32_t row = 0; row < grid.rows; ++row) {
    for (uint32_t column = 0; column < grid.columns; ++column)
      cells[grid.offset({row, column})] = values(row, column);
  }
  return bytes_of(dtype, cells);
}

CellValues small(Random& random, int limit) {
  return [&random, limit](int64_t, int64_t) { return static_cast<float>(random.between(-limit, limit)); };
}

Dims with_last_two_swapped(Dims dims) {
  std::swap(dims.back(), dims[dims.rank() - 2]);
  return dims;
}

std::string describe(const Side& side) {
  const Scheme& scheme = side.q.scheme;
  return api::text(side.q.shape, " ", side.plain, " ", scheme.format, scheme.block, " ", scheme.scale_format,
                   " ", scheme.scale_layout, scheme.zero_point ? " zero point" : "", " offset ",
                   side.q.offset.dtype, side.transposed ? " transposed" : "",
                   side.prepacked ? " prepacked" : "", " at ", side.placement.offset, " gap ",
                   side.placement.gap);
}

}  // namespace

Side Side::of(const Scheme& scheme, const Dims& shape, const CellValues& codes, const CellValues& scales,
              const CellValues& zero_points) {
  Result q{scheme, shape, codes_of(scheme.format, shape, codes)};
  q.scale = laid_out(formats::scale_dtype(scheme.scale_format), q, scales);
  if (scheme.zero_point) q.zero_point = laid_out(DType::int32, q, zero_points);
  if (scheme.two_level()) q.global_scale = bytes_of(DType::fp32, {1});
  return {q};
}

Side Side::of(DType dtype, const Dims& shape, const CellValues& values) {
  if (formats::holds_codes(dtype))
    return {{{}, shape, codes_of(formats::format_of(dtype), shape, values)}, dtype};
  std::vector<float> cells(element_count(shape));
  for (int64_t i = 0; std::cmp_less(i, cells.size()); ++i)
    cells[i] = values(i / shape.back(), i % shape.back());
  return {{{}, shape, bytes_of(dtype, cells)}, dtype};
}

std::ostream& operator<<(std::ostream& stream, const Product& product) {
  return stream << "a " << describe(product.a) << "; w " << describe(product.w)
                << api::text(product.w_up ? "; gated " : "; ", product.segments ? "grouped " : "",
                             product.options.activation, " bias ", product.bias.dtype,
                             product.options.fast_accum ? " fast" : "",
                             product.options.batch_invariant ? " invariant" : "", " to ", product.out_dtype,
                             " at ", product.out_placement.offset, " gap ", product.out_placement.gap);
}

Values integers(const std::vector<int32_t>& values) {
  const auto* bytes = reinterpret_cast<const uint8_t*>(values.data());
  return {DType::int32, Bytes(bytes, bytes + values.size() * sizeof(int32_t))};
}

PlacedProduct::PlacedProduct(Device device, const Product& product)
    : Placer(device), product_(product), options_(product.options) {
  factors_ = {place(product.a), place(product.w)};
  if (product.w_up) factors_.push_back(place(*product.w_up));
  std::optional<int64_t> experts;
  if (const auto& segments = product.segments) {
    experts = product.w.q.shape[0];
    segments_ = {place(integers(segments->starts)), place(integers(segments->counts))};
    if (segments->sources) segments_.sources = place(integers(*segments->sources));
  }
  options_.bias = place(product.bias, experts);
  options_.bias_up = place(product.bias_up, experts);
  options_.out_scale = place(product.out_scale);
  options_.out_offset = place(product.out_offset);
}

Factor Placer::place(const Side& side) {
  const Dims& shape = side.q.shape;
  if (side.plain != DType::none)
    return tensors_.emplace_back(device_, side.plain, shape, side.placement, &side.q.data).view();
  QuantizedView view = quantized_.emplace_back(device_, side.q, side.placement, false).view();
  if (side.prepacked) {
    PrepackedView packed{view.scheme, shape, view.offset.dtype};
    packed.memory = prepacked_.emplace_back(device_, prepacked_size(packed)).span();
    require(prepack({.device = device_}, view, packed));
    return packed;
  }
  if (!side.transposed) return view;
  const size_t columns = shape.back();
  const size_t rows = shape[shape.rank() - 2];
  Bytes turned(side.q.data.size());
  for (size_t i = 0; i < turned.size(); ++i)
    turned[i - i % (rows * columns) + i % columns * rows + i / columns % rows] = side.q.data[i];
  const TensorView stored =
      tensors_.emplace_back(device_, view.data.dtype, with_last_two_swapped(shape), side.placement, &turned)
          .view();
  view.data = {stored.data, stored.dtype, shape, with_last_two_swapped(stored.strides)};
  return view;
}

TensorView Placer::place(const Values& values, std::optional<int64_t> matrices) {
  if (values.dtype == DType::none) return {};
  const int64_t count = static_cast<int64_t>(values.bytes.size()) / size_of(values.dtype);
  const Dims shape = matrices ? Dims{*matrices, count / *matrices} : Dims{count};
  return tensors_.emplace_back(device_, values.dtype, shape, Placement{1, 3}, &values.bytes).view();
}

Rows PlacedProduct::new_output() const {
  const Dims shape = product_.segments ? grouped_linear_shape(factors_[0], factors_[1], segments_)
                                       : linear_shape(factors_[0], factors_[1]);
  return {device_, product_.out_dtype, shape, product_.out_placement};
}

LinearSurvey PlacedProduct::survey() const {
  LinearSurvey result;
  const Factor* up = product_.w_up ? &factors_[2] : nullptr;
  const Rows out = new_output();
  const Buffer workspace(device_, workspace_size(), 1);
  const Context context{.device = device_, .workspace = workspace.span()};
  require(product_.segments
              ? survey_grouped_linear(context, factors_[0], factors_[1], up, segments_, out.view(), options_,
                                      result)
              : survey_linear(context, factors_[0], factors_[1], up, out.view(), options_, result));
  return result;
}

problem::Linear PlacedProduct::problem() const {
  problem::Linear result;
  require(api::linear_problem(factors_[0], factors_[1], product_.w_up ? &factors_[2] : nullptr,
                              new_output().view(), options_, result,
                              product_.segments ? &segments_ : nullptr));
  return result;
}

std::vector<std::optional<LinearPlan>> PlacedProduct::plans() const {
  const std::vector<LinearPlan> plans = survey().plans;
  if (plans.empty()) return {std::nullopt};
  return {plans.begin(), plans.end()};
}

// Also for the plans of families after the device's first.
size_t PlacedProduct::workspace_size() const {
  const problem::Linear sizes = problem();
  const uint64_t rows = uint64_t{sizes.batches} * sizes.m * sizes.projections();
  const size_t for_splits =
      sizes.grouped ? 0 : std::min(matmul::split_bytes(rows, sizes.n, 8), matmul::kMaxWorkspace);
  return std::max(linear_workspace_size(factors_[0], factors_[1]), for_splits);
}

std::vector<float> PlacedProduct::run(std::optional<LinearPlan> plan, const plan::Choices& choices,
                                      const TuningTable* tuning) const {
  const Buffer workspace(device_, workspace_size(), 1);
  const Context context{
      .device = device_, .workspace = workspace.span(), .choices = &choices, .tuning = tuning};
  LinearOptions options = options_;
  options.plan = plan;
  const Rows out = new_output();
  const Factor& a = factors_[0];
  const Factor& w = factors_[1];
  if (product_.segments) {
    require(product_.w_up ? grouped_gated_linear(context, a, w, factors_[2], segments_, out.view(), options)
                          : grouped_linear(context, a, w, segments_, out.view(), options));
  } else {
    require(product_.w_up ? gated_linear(context, a, w, factors_[2], out.view(), options)
                          : linear(context, a, w, out.view(), options));
  }
  const Bytes bytes = out.read();
  static_cast<void>(workspace.read());
  if (product_.out_dtype != DType::int8) return floats_of(product_.out_dtype, bytes);
  std::vector<float> values;
  for (const uint8_t code : bytes) values.push_back(static_cast<int8_t>(code));
  return values;
}

::testing::AssertionResult close_to(const std::vector<float>& actual, const std::vector<float>& expected,
                                    double tolerance, double slack) {
  if (actual.size() != expected.size())
    return ::testing::AssertionFailure() << actual.size() << " values, not " << expected.size();
  size_t wrong = 0;
  size_t first = 0;
  for (size_t i = actual.size(); i-- > 0;) {
    if (actual[i] == expected[i] || (std::isnan(actual[i]) && std::isnan(expected[i]))) continue;
    const double error = std::fabs(double{actual[i]} - expected[i]);
    if (std::isfinite(error) && error <= tolerance * std::fabs(expected[i]) + slack) continue;
    ++wrong;
    first = i;
  }
  if (wrong == 0) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure() << wrong << " of " << actual.size() << " differ; value " << first
                                       << " is " << actual[first] << ", not " << expected[first];
}

void expect_product(Device device, const Product& product, const std::vector<float>& expected,
                    double tolerance, double slack) {
  const PlacedProduct placed(device, product);
  for (const std::optional<LinearPlan>& plan : placed.plans()) {
    ASSERT_TRUE(close_to(placed.run(plan), expected, tolerance, slack))
        << (plan ? name(*plan) : "no plan") << ": " << product;
  }
}

Side small_integers(Random& random, const Scheme& scheme, const Dims& shape) {
  const bool negatives = scheme.scale_format != ScaleFormat::e8m0;
  const auto scales = [&](int64_t, int64_t) {
    return random.pick({0.5F, 1.0F, 2.0F, negatives ? -1.0F : 1.0F});
  };
  Side side = Side::of(scheme, shape, small(random, 8), scales, small(random, 8));
  if (scheme.two_level()) side.q.global_scale = bytes_of(DType::fp32, {0.25F});
  return side;
}

Values small_integers(Random& random, DType dtype, int64_t count) {
  return {dtype, Side::of(dtype, {count}, small(random, 8)).q.data};
}

void add_random_epilogue(Random& random, Product& product) {
  const Dims& shape = product.w.q.shape;
  const int64_t n = shape[shape.rank() - 2];
  const auto maybe_bias = [&] {
    const auto dtype = random.pick({DType::none, DType::fp32, DType::bf16, DType::fp16});
    return dtype == DType::none ? Values{} : small_integers(random, dtype, n);
  };
  LinearOptions& options = product.options;
  product.bias = maybe_bias();
  options.activation = random.pick({Activation::identity, Activation::relu});
  options.scale = random.pick({1.0F, -0.5F});
  if (random.one_in(3)) {
    const Side& w = product.w;
    Side up = w.plain == DType::none ? small_integers(random, w.q.scheme, shape)
                                     : Side::of(w.plain, shape, small(random, 8));
    up.q.offset = w.q.offset;
    up.prepacked = w.prepacked;
    up.placement = {w.placement.offset, w.placement.gap + random.pick({0, 16})};
    product.w_up = up;
    product.bias_up = maybe_bias();
    options.scale_up = 0.125F;
  }
  product.out_dtype = random.pick({DType::fp32, DType::fp32, DType::bf16, DType::bf16, DType::fp16,
                                   DType::e4m3, DType::e4m3, DType::e5m2, DType::e4m3fnuz, DType::int8});
  if (!formats::holds_codes(product.out_dtype)) return;
  options.out_scale_value = random.pick({3.0F, 100.0F});
  options.out_offset_value = random.pick({0.0F, 0.5F});
  if (random.one_in(2)) return;
  const auto count = random.pick<int64_t>({1, n});
  const auto scales = [&](int64_t, int64_t) { return static_cast<float>(random.between(1, 50)); };
  product.out_scale = {DType::fp32, Side::of(DType::fp32, {count}, scales).q.data};
  product.out_offset = small_integers(random, DType::bf16, count);
}

void add_random_segments(Random& random, Product& product) {
  const int64_t experts = product.w.q.shape[0];
  const int64_t inputs = product.a.q.shape[0];
  const bool gathers = random.one_in(2);
  const int64_t rows = gathers ? random.between(1, 2 * inputs) : inputs;
  Segments& segments = product.segments.emplace();
  std::vector<int32_t> cuts{0, static_cast<int32_t>(rows)};
  while (std::ssize(cuts) <= experts)
    cuts.push_back(random.one_in(4) ? cuts.back() : random.between(0, rows));
  std::ranges::sort(cuts);
  const bool has_gaps = random.one_in(2);
  for (int64_t expert = 0; expert < experts; ++expert) {
    const int32_t room = cuts[expert + 1] - cuts[expert];
    segments.starts.push_back(cuts[expert]);
    segments.counts.push_back(has_gaps ? random.between(room / 2, room) : room);
  }
  if (random.one_in(4)) {
    std::ranges::reverse(segments.starts);
    std::ranges::reverse(segments.counts);
  }
  if (gathers) {
    segments.sources.emplace(rows);
    for (int32_t& source : *segments.sources) source = random.between(0, inputs - 1);
  }

  for (Values* bias : {&product.bias, &product.bias_up}) {
    if (bias->dtype != DType::none)
      *bias = small_integers(random, bias->dtype, experts * product.w.q.shape[1]);
  }
  const auto for_each_expert = [&](DType dtype) {
    return Side::of(dtype, {experts}, [&](int64_t, int64_t) { return random.pick({0.5F, 1.0F, 2.0F}); })
        .q.data;
  };
  for (Side* w : {&product.w, product.w_up ? &*product.w_up : &product.w}) {
    const Scheme& scheme = w->q.scheme;
    if (w->plain != DType::none || random.one_in(4)) continue;
    if (scheme.two_level()) w->q.global_scale = for_each_expert(DType::fp32);
    if (scheme.block != Block::tensor() || scheme.scale_format != ScaleFormat::fp32 ||
        w->q.offset.dtype != DType::none)
      continue;
    w->q.scale = for_each_expert(DType::fp32);
    if (scheme.zero_point) w->q.zero_point = small_integers(random, DType::int32, experts).bytes;
  }
}

std::vector<Product> products_for_every_kernel(Random& random, int64_t m, bool grouped) {
  const Dims shape = grouped ? Dims{2, 144, 128} : Dims{144, 128};
  constexpr Block kGroup = Block::group(128);
  std::vector<Product> products;
  for (const Format format : {Format::e4m3, Format::e4m3fnuz, Format::e5m2, Format::int8}) {
    for (const Block block : {Block::token(), Block::tile(), kGroup}) {
      products.push_back({small_integers(random, {format, block == Block::tile() ? kGroup : block}, {m, 128}),
                          small_integers(random, {format, block}, shape)});
    }
  }
  products.push_back(products.front());
  products.back().options.fast_accum = true;
  const auto add_prepacked = [&](const Side& a, const Scheme& scheme) {
    products.push_back({a, small_integers(random, scheme, shape)});
    products.back().w.prepacked = true;
    products.push_back(products.back());
    products.back().options.batch_invariant = true;
  };
  for (const Scheme& scheme :
       {presets::int4_group128, Scheme{Format::int4, Block::group(16)}, presets::int8_token,
        presets::fp8_token, presets::mxfp4, presets::nvfp4, presets::hif8_token}) {
    for (const DType dtype : {DType::bf16, DType::fp16})
      add_prepacked(Side::of(dtype, {m, 128}, small(random, 8)), scheme);
  }
  for (const Scheme& scheme : {presets::int4_group128, presets::mxfp4})
    add_prepacked(small_integers(random, presets::fp8_token, {m, 128}), scheme);
  products.push_back(products.back());
  products.back().options = {.fast_accum = true};
  for (size_t i = 0; grouped && i < products.size(); ++i) add_random_segments(random, products[i]);
  return products;
}

bool is_simulated(Device device) { return device.is_gpu() && build_info().backend == "simulator"; }

}  // namespace narrowcast::test

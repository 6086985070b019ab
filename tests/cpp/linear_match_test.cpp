// Every plan of every device gives the reference's answer on operands that leave no room for rounding.
#include <gmock/gmock.h>

#include "matmul/run.hpp"
#include "narrowcast/formats/element.hpp"
#include "tests/cpp/products.hpp"

namespace narrowcast::test {
namespace {

constexpr Block kGroup = Block::group(128);

class LinearMatch : public OnDevice {
 protected:
  Random random{GTEST_FLAG_GET(random_seed) * 16U + device().index};

  bool grouped = false;  // whether the last shapes were for a grouped product

  static int rounds() { return is_simulated(device()) ? 26 : 180; }

  static void expect_reference(const Product& product) {
    expect_product(device(), product, PlacedProduct(Device::cpu(), product).run());
  }

  // Rows that TMA can take, or else any.
  Placement placement(bool aligned, int64_t row_bytes) {
    if (!aligned) return {random.between(0, 3), random.pick({0, 1, 4, 8})};
    return {random.pick({0, 16}), (-row_bytes & 15) + random.pick({0, 32})};
  }

  // For a and w.
  std::pair<Dims, Dims> shapes() {
    const bool small = is_simulated(device());
    const int64_t m = random.between(1, random.pick({3, 20, small ? 70 : 140, small ? 20 : 600}));
    const int64_t n = random.between(1, random.pick({10, 70, small ? 140 : 500}));
    const int64_t k = random.one_in(3) ? 128 * random.between(1, 2) : random.between(1, small ? 300 : 1300);
    grouped = random.one_in(3);
    if (grouped) {
      const int64_t depth = random.one_in(4) ? k : formats::round_up(k, 16);
      return {{m, depth}, {random.between(1, small ? 3 : 6), n, depth}};
    }
    switch (random.between(0, 9)) {
      case 0: return {{2, m, k}, {n, k}};
      case 1: return {{m, k}, {2, n, k}};
      case 2: return {{2, 1, m, k}, {2, 1, n, k}};
      default: return {{m, k}, {n, k}};
    }
  }

  Side activations(const Dims& shape, DType dtype = DType::none) {
    if (dtype == DType::none) dtype = random.pick({DType::bf16, DType::fp16});
    return {{{}, shape, small_integers(random, dtype, element_count(shape)).bytes}, dtype};
  }

  void finish(Product& product, bool aligned) {
    const Dims& shape = product.w.q.shape;
    product.a.placement = placement(aligned, shape.back());
    product.w.placement = placement(aligned, formats::code_bytes(product.w.q.scheme.format, shape.back()));
    add_random_epilogue(random, product);
    if (grouped) add_random_segments(random, product);
    product.out_placement = placement(aligned && !random.one_in(6), shape[shape.rank() - 2]);
  }

  Scheme any_scales(Scheme scheme) {
    scheme.scale_format = random.pick({ScaleFormat::fp32, ScaleFormat::bf16, ScaleFormat::fp16});
    scheme.scale_layout =
        random.pick({ScaleLayout::row_major, ScaleLayout::column_major, ScaleLayout::column_major_aligned});
    scheme.zero_point = formats::is_integer(scheme.format) && random.one_in(2);
    if (scheme.zero_point || random.one_in(2)) return scheme;
    scheme.scale_format = random.pick({ScaleFormat::e4m3, ScaleFormat::e8m0});
    if (scheme.scale_format == ScaleFormat::e8m0) scheme.pow2 = Pow2::up;
    if (scheme.block.rows == 1 && scheme.block.columns > 0 && random.one_in(2))
      scheme.scale_layout = ScaleLayout::tiled_128x4;
    return scheme;
  }

  void maybe_add_offset(Side& side) {
    const Scheme& scheme = side.q.scheme;
    if (scheme.zero_point || formats::is_tiled(scheme.scale_layout) || !random.one_in(3)) return;
    const TensorLayout scales = quantized_layout(side.q.shape, scheme).scale;
    side.q.offset = small_integers(random, DType::fp16, scales.bytes() / size_of(scales.dtype));
  }
};

TEST_P(LinearMatch, UsualOperands) {
  for (int round = 0; round < rounds() && !HasFailure(); ++round) {
    const Format format = random.pick({Format::e4m3, Format::e4m3, Format::int8, Format::int8, Format::e5m2});
    const bool blockwise = random.one_in(2);
    Scheme a{format, blockwise ? kGroup : random.pick({Block::tensor(), Block::token()})};
    Scheme w{format, blockwise ? random.pick({Block::tile(), Block::tile(), kGroup, Block::token()})
                               : random.pick({Block::tensor(), Block::token()})};
    a.scale_layout =
        random.pick({ScaleLayout::row_major, ScaleLayout::column_major, ScaleLayout::column_major_aligned});
    (round % 2 == 0 ? a : w).zero_point = format == Format::int8 && !blockwise && random.one_in(2);
    const auto [a_shape, w_shape] = shapes();
    Product product{small_integers(random, a, a_shape), small_integers(random, w, w_shape)};
    finish(product, true);
    expect_reference(product);
  }
}

TEST_P(LinearMatch, AnyQuantizedOperands) {
  for (int round = 0; round < rounds() && !HasFailure(); ++round) {
    const bool integers = random.one_in(3);
    const auto side = [&](const Dims& shape) {
      const Format format =
          integers ? Format::int8 : random.pick({Format::e4m3, Format::e4m3fnuz, Format::e5m2});
      if (random.one_in(8)) {
        return Side::of(formats::storage_dtype(format), shape,
                        [&](int64_t, int64_t) { return static_cast<float>(random.between(-8, 8)); });
      }
      const Block block =
          random.pick({Block::tensor(), Block::token(), kGroup, Block::group(256), Block::tile()});
      Side result = small_integers(random, any_scales({format, block}), shape);
      if (integers) maybe_add_offset(result);
      return result;
    };
    const auto [a_shape, w_shape] = shapes();
    Product product{side(a_shape), side(w_shape)};
    product.w.transposed = random.one_in(4);
    product.w.prepacked = product.w.plain == DType::none && random.one_in(8);
    finish(product, random.one_in(2));
    expect_reference(product);
  }
}

TEST_P(LinearMatch, AnyPairOfSchemes) {
  for (int round = 0; round < rounds() && !HasFailure(); ++round) {
    const auto side = [&](const Dims& shape) {
      const auto format = static_cast<Format>(random.between(0, formats::kFormatCount - 1));
      const Block block = random.pick(
          {Block::tensor(), Block::token(), Block::group(16 << random.between(0, 4)), Block::tile()});
      Side result = small_integers(random, any_scales({format, block}), shape);
      maybe_add_offset(result);
      return result;
    };
    const auto [a_shape, w_shape] = shapes();
    Product product{side(a_shape), side(w_shape)};
    product.w.prepacked = random.one_in(2);
    finish(product, random.one_in(2));
    expect_reference(product);
  }
}

TEST_P(LinearMatch, Fp8ByFourBits) {
  for (int round = 0; round < (is_simulated(device()) ? 6 : 300) && !HasFailure(); ++round) {
    Scheme scheme = presets::mxfp4;
    if (random.one_in(2)) {
      scheme = {Format::int4, random.pick({kGroup, kGroup, Block::group(256), Block::token(), Block::tile()}),
                random.pick({ScaleFormat::fp32, ScaleFormat::bf16, ScaleFormat::fp16})};
    }
    const auto [a_shape, w_shape] = shapes();
    Product product{small_integers(random, random.pick({presets::fp8_token, presets::fp8_tensor}), a_shape),
                    small_integers(random, scheme, w_shape)};
    product.w.prepacked = true;
    finish(product, true);
    expect_reference(product);
  }
}

TEST_P(LinearMatch, WeightOnly) {
  for (int round = 0; round < 2 * rounds() && !HasFailure(); ++round) {
    const Format format = random.pick({Format::e4m3, Format::e4m3fnuz, Format::e5m2, Format::int8,
                                       Format::int8, Format::int4, Format::int4, Format::e2m1, Format::hif8});
    const Block block =
        random.pick({Block::tensor(), Block::token(), Block::group(16 << random.between(0, 4)),
                     Block::group(16 << random.between(0, 4)), Block::tile()});
    const auto [a_shape, w_shape] = shapes();
    Product product{activations(a_shape), small_integers(random, any_scales({format, block}), w_shape)};
    maybe_add_offset(product.w);
    product.w.transposed = !formats::is_packed(format) && random.one_in(4);
    product.w.prepacked = random.one_in(4);
    finish(product, !random.one_in(3));
    expect_reference(product);
  }
}

// Weights that the tuned kernels take.
TEST_P(LinearMatch, UsualPrepackedWeights) {
  for (int round = 0; round < (is_simulated(device()) ? 20 : 300) && !HasFailure(); ++round) {
    Scheme scheme =
        random.pick({presets::int4_group128, presets::int4_group128, presets::int8_token, presets::int8_token,
                     presets::fp8_token, presets::mxfp4, presets::nvfp4, presets::hif8_token});
    if (scheme != presets::nvfp4 && scheme != presets::hif8_token && !random.one_in(3)) {
      scheme = any_scales(
          {scheme.format, random.pick({Block::tensor(), Block::token(), Block::tile(), Block::group(16),
                                       Block::group(32), Block::group(64), kGroup, Block::group(256)})});
    }
    const auto [a_shape, w_shape] = shapes();
    Product product{activations(a_shape), small_integers(random, scheme, w_shape)};
    if (formats::is_integer(scheme.format)) maybe_add_offset(product.w);
    product.w.prepacked = true;
    finish(product, true);
    expect_reference(product);
  }
}

TEST_P(LinearMatch, PrepackingMatchesTheReferenceAndCanBeUndone) {
  for (int round = 0; round < rounds() && !HasFailure(); ++round) {
    const Format format = random.pick({Format::e4m3, Format::int8, Format::int4, Format::e2m1, Format::hif8});
    const Block block = random.pick(
        {Block::tensor(), Block::token(), Block::tile(), Block::group(16 << random.between(0, 4))});
    Scheme scheme = random.one_in(6) ? presets::mxfp4 : any_scales({format, block});
    if (scheme.scale_layout != ScaleLayout::column_major) scheme.scale_layout = ScaleLayout::row_major;
    Side w = small_integers(random, scheme, shapes().second);
    for (uint8_t& byte : w.q.data) byte = random.between(0, 255);
    if (scheme == presets::mxfp4) w.q.scale[0] = random.between(0, 255);
    maybe_add_offset(w);
    std::vector<Bytes> packed_bytes;
    for (const Device on : {Device::cpu(), device()}) {
      const Stored plain(on, w.q, placement(false, 0), false);
      const Stored unpacked(on, w.q, placement(false, 0), true);
      PrepackedView packed{scheme, w.q.shape, w.q.offset.dtype};
      const Buffer memory(on, prepacked_size(packed));
      packed.memory = memory.span();
      require(prepack({.device = on}, plain.view(), packed));
      require(unpack({.device = on}, packed, unpacked.view()));
      packed_bytes.push_back(memory.read());
      const Result result = unpacked.read();
      EXPECT_TRUE(result.data == w.q.data && result.scale == w.q.scale &&
                  result.zero_point == w.q.zero_point && result.global_scale == w.q.global_scale &&
                  result.offset.bytes == w.q.offset.bytes)
          << Product{w, w};
    }
    EXPECT_TRUE(packed_bytes[0] == packed_bytes[1]) << Product{w, w};
  }
}

// Enough tiles that persistent blocks take several, and bands of them end short. At this size the portable
// kernel stands in for the reference.
TEST_P(LinearMatch, ManyTiles) {
  if (is_simulated(device())) GTEST_SKIP() << "too slow to simulate";
  const std::array schemes{presets::fp8_token, presets::fp8_group128, presets::int8_token,
                           presets::int4_group128, presets::mxfp4};
  for (size_t round = 0; round < 3 * schemes.size(); ++round) {
    const Scheme& named = schemes[round % schemes.size()];
    const Scheme& a = named == presets::mxfp4 ? presets::fp8_token : named;
    // Dense, and then with a few large experts and with many small ones.
    const int64_t experts = std::array{0, 2, 40}[round / schemes.size()];
    const int64_t n = experts == 40 ? 520 : 2008;
    const bool weight_only = a == presets::int4_group128;
    const Scheme w = a == presets::fp8_group128 ? presets::fp8_block128 : named;
    Product product{weight_only ? activations({2400, 1424}) : small_integers(random, a, {2400, 1424}),
                    small_integers(random, w, experts == 0 ? Dims{n, 1424} : Dims{experts, n, 1424})};
    if (experts > 0) add_random_segments(random, product);
    product.w.prepacked = formats::is_packed(w.format);
    product.out_dtype = DType::bf16;
    const PlacedProduct placed(device(), product);
    const std::vector<float> expected = placed.run(LinearPlan{LinearPlan::Kernel::portable, 64, 128});
    for (const LinearPlan& plan : placed.survey().plans) {
      if (plan.kernel != LinearPlan::Kernel::wide && plan.kernel != LinearPlan::Kernel::mma &&
          (experts == 0 || plan.cluster > 1))
        continue;
      EXPECT_TRUE(close_to(placed.run(plan), expected)) << name(plan);
    }
  }
}

// The planner's tests show that these products reach every kernel.
TEST_P(LinearMatch, EveryPlanLaunchesItsOwnKernel) {
  DeviceFacts facts;
  require(gpu_facts(device().index, facts));
  matmul::FamilySet usable;
  require(matmul::families_in_use(facts, usable));
  std::vector<Product> products = products_for_every_kernel(random, is_simulated(device()) ? 17 : 290, false);
  if (!is_simulated(device()))
    std::ranges::move(products_for_every_kernel(random, 290, true), std::back_inserter(products));
  for (const Product& product : products) {
    const std::vector<float> expected = PlacedProduct(Device::cpu(), product).run();
    const PlacedProduct placed(device(), product);
    for (const matmul::Candidate& candidate : matmul::candidates(placed.problem(), facts, usable)) {
      std::vector<size_t> launched;
      EXPECT_TRUE(
          close_to(placed.run(candidate.plan, {.blocks_per_launch = 2, .launched = &launched}), expected))
          << name(candidate.plan) << ": " << product;
      EXPECT_EQ(launched.at(0), candidate.instance) << name(candidate.plan) << ": " << product;
    }
  }
}

TEST_P(LinearMatch, TheTuningTableChoosesAmongLegalPlans) {
  const Product product{small_integers(random, presets::fp8_token, {5, 64}),
                        small_integers(random, presets::fp8_token, {24, 64})};
  const PlacedProduct placed(device(), product);
  const LinearSurvey survey = placed.survey();
  EXPECT_EQ(survey.key.types, "e4m3/1xall e4m3/1xall fp32");
  const auto launched = [&](std::optional<LinearPlan> plan, const TuningTable* table) {
    std::vector<size_t> kernels;
    placed.run(plan, {.launched = &kernels}, table);
    return kernels;
  };
  const auto with_table = [&](int64_t first_m, const LinearPlan& plan) {
    TuningTable table;
    table.set(survey.key, first_m, 8, plan);
    return launched({}, &table);
  };
  const LinearPlan worst = survey.plans.back();
  EXPECT_EQ(launched({}, nullptr), launched(survey.plans.front(), nullptr));
  EXPECT_NE(launched({}, nullptr), launched(worst, nullptr));
  EXPECT_EQ(with_table(5, worst), launched(worst, nullptr));
  EXPECT_EQ(with_table(6, worst), launched({}, nullptr));
  const LinearPlan unknown{LinearPlan::Kernel::wide, 7, 7};
  EXPECT_EQ(with_table(1, unknown), launched({}, nullptr));
  EXPECT_THAT([&] { placed.run(unknown); },
              ::testing::ThrowsMessage<std::runtime_error>(::testing::HasSubstr("wide:7x7:1 cannot run")));
}

INSTANTIATE_TEST_SUITE_P(, LinearMatch, ::testing::ValuesIn(gpus()), device_name);

TEST(LinearPlan, NamesRoundTrip) {
  const LinearPlan plan{LinearPlan::Kernel::narrow, 32, 64, 4};
  EXPECT_EQ(name(plan), "narrow:32x64:4");
  EXPECT_EQ(parse_plan(name(plan)), plan);
  for (const char* text : {"", "narrow", "narrow:32x64", "narrow:32x64:4 ", "narrow:-1x64:4", "narrow:0x1:1",
                           "wide:99999999999x1:1", "other:1x1:1"}) {
    EXPECT_EQ(parse_plan(text), std::nullopt) << text;
  }
}

}  // namespace
}  // namespace narrowcast::test

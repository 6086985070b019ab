// Routing, sorting, combining and the whole layer: each device against the reference, whose values
// tests/python/test_experts.py holds to torch.
#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <set>

#include "narrowcast/formats/scalar.hpp"
#include "tests/cpp/products.hpp"

namespace narrowcast::test {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using Integers = std::vector<int32_t>;

Integers integers_in(const Rows& rows) {
  const Bytes bytes = rows.read();
  Integers values(bytes.size() / sizeof(int32_t));
  std::ranges::copy(bytes, reinterpret_cast<uint8_t*>(values.data()));
  return values;
}

// Ids of either width, on a device.
class PlacedIds {
 public:
  PlacedIds(Device device, const std::vector<int64_t>& ids, int64_t k, bool wide)
      : wide_(wide), tokens_(std::ssize(ids) / k), k_(k) {
    Bytes bytes(ids.size() * (wide ? 8 : 4));
    for (size_t i = 0; i < ids.size(); ++i) std::memcpy(&bytes[i * (wide ? 8 : 4)], &ids[i], wide ? 8 : 4);
    buffer_ = Buffer(device, bytes);
  }

  ExpertIds view() const {
    if (wide_) return {reinterpret_cast<const int64_t*>(buffer_.data()), tokens_, k_};
    return {reinterpret_cast<const int32_t*>(buffer_.data()), tokens_, k_};
  }

 private:
  bool wide_;
  int64_t tokens_;
  int64_t k_;
  Buffer buffer_;
};

struct Routing {
  int64_t experts = 1;
  int64_t k = 1;
  std::vector<int64_t> ids{};
  bool wide = false;
  Values expert_map{};

  int64_t tokens() const { return std::ssize(ids) / k; }
};

// Starts, counts, sources and the slots' rows.
std::vector<Integers> sorted(Device device, const Routing& routing) {
  std::vector<Rows> out;
  for (const Dims& shape : {Dims{routing.experts}, Dims{routing.experts}, Dims{std::ssize(routing.ids)},
                            Dims{routing.tokens(), routing.k}})
    out.emplace_back(device, DType::int32, shape, Placement{});
  Placer placer(device);
  require(sort_by_expert({.device = device}, PlacedIds(device, routing.ids, routing.k, routing.wide).view(),
                         {out[0].view(), out[1].view(), out[2].view(), out[3].view()},
                         placer.place(routing.expert_map)));
  return {integers_in(out[0]), integers_in(out[1]), integers_in(out[2]), integers_in(out[3])};
}

struct Routed {
  Integers ids;
  std::vector<float> weights;
};

Routed routed(Device device, const Values& logits, int64_t tokens, int64_t k, const Values& bias,
              RouteOptions options) {
  Placer placer(device);
  options.bias = placer.place(bias);
  const Rows ids(device, DType::int32, {tokens, k}, {1, 1});
  const Rows weights(device, DType::fp32, {tokens, k}, {0, 2});
  require(route({.device = device}, placer.place(logits, tokens), ids.view(), weights.view(), options));
  return {integers_in(ids), floats_of(DType::fp32, weights.read())};
}

struct Layer {
  Routing routing{};
  Side x{};
  Values weights{};
  std::optional<Side> gate{};
  Side up{};
  Side down{};
  Values bias_up{};
  Values bias_down{};
  std::optional<Scheme> activations{};
  Values input_scale{};
  Values down_input_scale{};
};

std::vector<float> run_layer(Device device, const Layer& given) {
  Placer placer(device);
  const Routing& routing = given.routing;
  const TensorView x = placer.place(given.x).view.data;
  const PlacedIds ids(device, routing.ids, routing.k, routing.wide);
  const ExpertLayer layer{.w_gate = given.gate ? std::optional(placer.place(*given.gate)) : std::nullopt,
                          .w_up = placer.place(given.up),
                          .w_down = placer.place(given.down),
                          .bias_up = placer.place(given.bias_up, routing.experts),
                          .bias_down = placer.place(given.bias_down, routing.experts),
                          .activation = Activation::relu,
                          .input = {given.activations, placer.place(given.input_scale)},
                          .down_input = {given.activations, placer.place(given.down_input_scale)},
                          .expert_map = placer.place(routing.expert_map)};
  const Buffer workspace(device, experts_workspace_size(x, ids.view(), layer), 1);
  const Rows out(device, x.dtype, x.shape, {});
  require(experts({.device = device, .workspace = workspace.span()}, x, ids.view(),
                  placer.place(given.weights, routing.tokens()), layer, out.view()));
  static_cast<void>(workspace.read());
  return floats_of(x.dtype, out.read());
}

class Experts : public OnDevice {
 protected:
  Random random{GTEST_FLAG_GET(random_seed) * 16U + device().index};

  static int64_t size(int64_t real, int64_t simulated) { return is_simulated(device()) ? simulated : real; }

  // Some ids name no expert, and some repeat.
  Routing any_routing(int64_t tokens, int64_t experts, int64_t k) {
    Routing routing{.experts = experts, .k = k, .wide = random.one_in(2)};
    const int64_t all = random.one_in(3) ? 2 * experts : experts;
    for (int64_t slot = 0; slot < tokens * k; ++slot) {
      const auto wild =
          random.pick<int64_t>({-1, all, INT32_MIN, routing.wide ? int64_t{1} << 32 : INT32_MAX});
      routing.ids.push_back(random.one_in(8) ? wild : random.between(0, all - 1));
    }
    if (all == experts) return routing;
    Integers map(all);
    for (int32_t& local : map) local = random.between(-2, experts);
    routing.expert_map = integers(map);
    return routing;
  }

  Values floats(DType dtype, int64_t count, int64_t limit, float step) {
    return {dtype, Side::of(dtype, {count}, [&](int64_t, int64_t) {
                     return static_cast<float>(random.between(-limit, limit)) * step;
                   }).q.data};
  }
};

TEST_P(Experts, TheSortIsStableAndPutsSkippedSlotsLast) {
  EXPECT_THAT(sorted(device(), {.experts = 3, .k = 2, .ids = {2, 0, -1, 2, 3, 2}}),
              ElementsAre(Integers{0, 1, 1}, Integers{1, 0, 3}, Integers{0, 0, 1, 2, 1, 2},
                          Integers{1, 0, -1, 2, -1, 3}));
}

TEST_P(Experts, TheSortMatchesTheReference) {
  for (int round = 0; round < size(60, 6) && !HasFailure(); ++round) {
    const Routing routing = any_routing(random.between(0, random.pick<int64_t>({3, size(5000, 150)})),
                                        random.between(1, size(1024, 9)), random.between(1, 16));
    ASSERT_EQ(sorted(device(), routing), sorted(Device::cpu(), routing)) << "round " << round;
  }
}

TEST_P(Experts, RoutingMatchesTheReference) {
  for (int round = 0; round < size(200, 24) && !HasFailure(); ++round) {
    RouteOptions options{.score = random.pick({RouterScore::softmax, RouterScore::sigmoid}),
                         .groups = random.pick({1, 1, 3, 8}),
                         .renormalize = random.one_in(2),
                         .scale = 2.5F};
    options.top_groups = random.between(1, options.groups);
    const int64_t each = random.between(1, random.pick<int64_t>({4, 40, size(2048, 200) / options.groups}));
    const int64_t tokens = random.between(1, size(40, 3));
    const int64_t k = random.between(1, std::min<int64_t>(each * options.top_groups, 70));
    // Few values, so that many tie.
    const Values logits = floats(random.pick({DType::fp32, DType::bf16, DType::fp16}),
                                 tokens * each * options.groups, 3, 0.75F);
    const Values bias =
        random.one_in(2) ? floats(DType::fp32, each * options.groups, 3000, 0x1p-12F) : Values{};
    const Routed expected = routed(Device::cpu(), logits, tokens, k, bias, options);
    const Routed actual = routed(device(), logits, tokens, k, bias, options);
    ASSERT_EQ(actual.ids, expected.ids) << "round " << round;
    ASSERT_TRUE(close_to(actual.weights, expected.weights, 4e-6)) << "round " << round;
  }
}

TEST_P(Experts, AnyLogitsGiveDistinctValidIds) {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  for (const RouterScore score : {RouterScore::softmax, RouterScore::sigmoid}) {
    for (const Values& bias : {Values{}, floats(DType::bf16, 96, 4, 1)}) {
      for (const float usual : {std::nanf(""), -kInfinity, kInfinity, -200.0F}) {
        std::vector<float> logits(96, usual);
        logits[70] = random.pick({usual, 1.0F});
        const auto [ids, weights] =
            routed(device(), Values::of(DType::fp32, logits), 1, 22, bias, {score, {}, 8, 2});
        EXPECT_EQ(std::set(ids.begin(), ids.end()).size(), 22U);
        EXPECT_THAT(ids, ::testing::Each(::testing::AllOf(::testing::Ge(0), ::testing::Lt(96))));
        if (usual == -200) {
          EXPECT_TRUE(std::ranges::all_of(weights, [](float weight) { return std::isfinite(weight); }));
        }
      }
    }
  }
}

TEST_P(Experts, CombiningGivesTheReferencesBytes) {
  for (int round = 0; round < size(100, 16) && !HasFailure(); ++round) {
    const int64_t tokens = random.between(1, size(70, 5));
    const int64_t k = random.between(1, 19);
    const int64_t columns = random.between(1, 40) * random.pick({1, 8, 8});
    const auto dtype = random.pick({DType::bf16, DType::bf16, DType::fp16, DType::fp32});
    const DType out_dtype = random.one_in(5) ? DType::fp32 : dtype;
    const Values rows = floats(dtype, tokens * k * columns, 1000, 0.013F);
    const DType weight_dtype = random.pick({DType::fp32, DType::bf16, DType::fp16});
    Integers slot_rows(tokens * k);
    std::vector<float> weights;
    for (int32_t& row : slot_rows) {
      row = random.between(-2, tokens * k + 1);
      weights.push_back(row < 0 || row >= tokens * k ? std::nanf("")
                                                     : static_cast<float>(random.between(-99, 99)) / 97);
    }
    const Values slot_values = integers(slot_rows);
    const Placement placement{0, random.pick({0, 8, 8, 1})};
    const auto run = [&](Device on) {
      Placer placer(on);
      const Rows slots(on, DType::int32, {tokens, k}, {}, &slot_values.bytes);
      const Rows out(on, out_dtype, {tokens, columns}, placement);
      require(combine({.device = on}, Rows(on, dtype, {tokens * k, columns}, placement, &rows.bytes).view(),
                      {.slot_rows = slots.view()}, placer.place(Values::of(weight_dtype, weights), tokens),
                      out.view()));
      return out.read();
    };
    const Bytes actual = run(device());
    ASSERT_TRUE(same_bytes(actual, run(Device::cpu()))) << "round " << round;
    ASSERT_TRUE(std::ranges::none_of(floats_of(out_dtype, actual), formats::is_nan));
  }
}

// More experts than one wave can scan at once.
TEST_P(Experts, AFewRowsAmongManyExpertsFindTheirWeights) {
  for (const int64_t experts : {33, 896, 4200}) {
    Product product{small_integers(random, presets::fp8_token, {9, 16}),
                    small_integers(random, presets::fp8_token, {experts, 8, 16})};
    Segments& segments = product.segments.emplace(Segments{Integers(experts), Integers(experts)});
    int32_t start = 0;
    for (const int64_t expert : {random.between(0, experts - 3), experts - 2, experts - 1}) {
      segments.starts[expert] = start;
      start += segments.counts[expert] = 3;
    }
    expect_product(device(), product, PlacedProduct(Device::cpu(), product).run());
  }
}

// The buffers' guards, and the simulator, catch any access outside.
TEST_P(Experts, WildSegmentsStayInsideTheOutput) {
  std::vector<Product> products = products_for_every_kernel(random, 40, true);
  if (is_simulated(device())) products.resize(1);
  for (Product& product : products) {
    Integers sources(40, -1);
    sources.back() = INT32_MAX;
    product.segments = {{30, -5}, {INT32_MAX, 20}, sources};
    expect_product(device(), product, PlacedProduct(Device::cpu(), product).run());
    product.segments = {{INT32_MAX, 3}, {7, INT32_MIN}};
    expect_product(device(), product, PlacedProduct(Device::cpu(), product).run());
    product.segments = {{0, 0}, {40, 40}};
    const PlacedProduct overlapping(device(), product);
    for (const std::optional<LinearPlan>& plan : overlapping.plans()) EXPECT_NO_THROW(overlapping.run(plan));
  }
}

// Powers of two for scales make the first product exact, so every device quantizes the same hidden values.
TEST_P(Experts, ALayerMatchesTheReference) {
  for (int round = 0; round < size(150, 8) && !HasFailure(); ++round) {
    int64_t tokens = round % 3 == 0 ? 1 : random.between(2, random.pick<int64_t>({5, size(200, 12)}));
    int64_t count = random.between(1, size(12, 3));
    int64_t k = random.between(1, 4);
    auto h = random.pick<int64_t>({48, 50, size(400, 64), size(512, 128)});
    auto i = random.pick<int64_t>({64, 80, size(192, 33), size(232, 16)});
    if (round % 8 == 1) {  // large enough that the tokens are copied to their rows
      count = random.between(1, size(2, 1));
      tokens = 64 * count;
      k = 2;
      h = random.pick<int64_t>({17, size(272, 16)});
      i = 1024;
    }
    const DType dtype = DType::bf16;
    Layer layer{.routing = any_routing(tokens, count, k)};
    layer.x = {{{}, {tokens, h}, floats(dtype, tokens * h, 2, 1).bytes}, dtype};
    layer.weights = floats(DType::fp32, std::ssize(layer.routing.ids), 8, 0.125F);
    const Scheme w =
        random.pick({presets::fp8_tensor, presets::fp8_token, presets::fp8_block128, presets::int8_token,
                     presets::int4_group128, presets::mxfp4, presets::nvfp4});
    if (formats::code_bits(w.format) == 8 && !random.one_in(4)) {
      layer.activations = {
          .format = w.format, .block = w.block, .pow2 = w.block == Block::tensor() ? Pow2::none : Pow2::up};
      if (w.block == Block::tensor()) {
        const auto scales = [&](float unit) {
          std::vector<float> each(random.pick<int64_t>({1, count}));
          for (float& scale : each) scale = unit * random.pick({1.0F, 2.0F, 4.0F});
          return Values::of(DType::fp32, each);
        };
        layer.input_scale = scales(0.5F);
        layer.down_input_scale = scales(256);
      }
    }
    const auto weight = [&](int64_t rows, int64_t columns) {
      Side side = small_integers(random, w, {count, rows, columns});
      side.prepacked = !layer.activations && !random.one_in(5);
      return side;
    };
    layer.up = weight(i, h);
    layer.down = weight(h, i);
    if (!random.one_in(3)) {
      layer.gate = weight(i, h);
      layer.gate->prepacked = layer.up.prepacked;
    }
    if (random.one_in(2)) layer.bias_up = small_integers(random, dtype, count * i);
    if (random.one_in(2)) layer.bias_down = small_integers(random, DType::fp32, count * h);

    const std::vector<float> expected = run_layer(Device::cpu(), layer);
    const float largest =
        std::fabs(std::ranges::max(expected, {}, [](float value) { return std::fabs(value); }));
    ASSERT_TRUE(close_to(run_layer(device(), layer), expected, 0, largest / 64)) << "round " << round;
  }
}

// scripts/check_gpu runs this under compute-sanitizer, so it launches each kernel only once or twice.
TEST_P(Experts, SampleOfRouting) {
  const Values logits = floats(DType::fp32, int64_t{3} * 96, 3, 0.75F);
  const RouteOptions options{.groups = 8, .top_groups = 2};
  EXPECT_EQ(routed(device(), logits, 3, 6, {}, options).ids,
            routed(Device::cpu(), logits, 3, 6, {}, options).ids);

  const Routing several_waves = any_routing(200, 5, 4);
  EXPECT_EQ(sorted(device(), several_waves), sorted(Device::cpu(), several_waves));

  // A scale for each expert has the tokens copied to their rows. Each width takes another kernel to combine,
  // and the general matmul, since other samples have the tuned ones.
  for (const int64_t h : {40, 50}) {
    const Layer layer{.routing = any_routing(5, 2, 2),
                      .x = {{{}, {5, h}, floats(DType::bf16, 5 * h, 2, 1).bytes}, DType::bf16},
                      .weights = floats(DType::fp32, 10, 8, 0.125F),
                      .up = small_integers(random, presets::fp8_tensor, {2, 24, h}),
                      .down = small_integers(random, presets::fp8_tensor, {2, h, 24}),
                      .activations = presets::fp8_tensor,
                      .input_scale = Values::of(DType::fp32, {0.5F, 1}),
                      .down_input_scale = Values::of(DType::fp32, {4, 8})};
    EXPECT_TRUE(close_to(run_layer(device(), layer), run_layer(Device::cpu(), layer)));
  }
}

INSTANTIATE_TEST_SUITE_P(, Experts, ::testing::ValuesIn(all_devices()), device_name);

TEST(ExpertArguments, ALayerThatIsRefusedWritesNothing) {
  Random random(0);
  const Device cpu = Device::cpu();
  Placer placer(cpu);
  const TensorView x = placer.place(small_integers(random, DType::bf16, 64), 2);
  const PlacedIds ids(cpu, {0, 1}, 1, false);
  const TensorView weights = placer.place(small_integers(random, DType::fp32, 2), 2);
  const ExpertLayer good{.w_gate = {},
                         .w_up = placer.place(small_integers(random, presets::fp8_token, {2, 16, 32})),
                         .w_down = placer.place(small_integers(random, presets::fp8_token, {2, 32, 16}))};
  const auto refusal = [&](const ExpertLayer& layer, size_t bytes = 1 << 16) {
    const Buffer workspace(cpu, bytes);
    const Rows out(cpu, DType::bf16, {2, 32}, {});
    const Status status = experts({.workspace = workspace.span()}, x, ids.view(), weights, layer, out.view());
    if (!status.ok()) {
      EXPECT_THAT(out.read(), ::testing::Each(kPoison));
      EXPECT_THAT(workspace.read(), ::testing::Each(kPoison));
    }
    return std::string(status.message());
  };
  const auto changed = [&](auto change) {
    ExpertLayer layer = good;
    change(layer);
    return refusal(layer);
  };
  EXPECT_EQ(refusal(good), "");
  EXPECT_THAT(refusal(good, 100), HasSubstr("the workspace has 100 bytes"));
  EXPECT_THAT(changed([](ExpertLayer& layer) { layer.w_down = layer.w_up; }), HasSubstr("[E, H, I]"));
  EXPECT_THAT(changed([&](ExpertLayer& layer) { layer.bias_down = weights; }),
              HasSubstr("must have shape [2, 32]"));
  EXPECT_THAT(changed([&](ExpertLayer& layer) { layer.bias_gate = weights; }), HasSubstr("without w_gate"));
  EXPECT_THAT(changed([](ExpertLayer& layer) { layer.down_input.scheme = presets::fp8_tensor; }),
              HasSubstr("would mix tokens"));
  EXPECT_THAT(changed([](ExpertLayer& layer) { layer.activation = Activation::swiglu; }),
              HasSubstr("needs an up projection"));
}

}  // namespace
}  // namespace narrowcast::test

#include "bench/command_line.hpp"

#include <algorithm>
#include <charconv>
#include <sstream>
#include <stdexcept>

namespace narrowcast::bench {

const char* const kUsage = R"(usage: narrowcast-bench [options]

Checks each operation against the CPU reference, then times it beside a kernel that only moves its bytes.

  --ops=A,B,...      presets; fp8_static, int8_static; nvfp4_dynamic; dequantize_PRESET; rms_norm_, silu_,
                     smoothed_ or scattered_ and one of these whose scale is static or within a row;
                     searched_ and a preset with scales within rows; transposed_ and any; all
                     (default: fp8_token, int8_token, fp8_group128, fp8_static, fp8_tensor)
  --shapes=MxK,...   default: the 30 standard shapes; on the CPU, those up to 1024 rows
  --dtype=TYPE       of the values: bf16 (default), fp16 or fp32
  --layout=LAYOUT    of the scales, as in column_major or tiled_128x4
  --gap=COUNT        of values between rows, as in a column slice (default: 0)
  --device=DEVICE    cpu, or a GPU's index (default: GPU 0 if there is one)
  --launch=MODE      dependent (default, where the GPU has it) or plain
  --force=W:P:T[:N],...  times these kernel variants: pack width, packs, threads, partial maxima; 0 is free
  --benchmark_out=FILE   also writes JSON; Google Benchmark's other flags work too

Matrix products are checked too, and timed on their own:

  --ops=A,B,...      linear_fp8_tensor, linear_fp8_token, linear_int8_token, linear_fp8_block128,
                     linear_fp8_group128, linear_fp8_mxfp4, linear_fp8_int4; gated_fp8_tensor;
                     weights_PRESET, with 16-bit activations; products
  --shapes=MxNxK,... default: four layers at six sizes of M; on the CPU, one small shape
  --layout=LAYOUT    of the activations' scales
  --activation=NAME  adds a bias, and identity, relu, relu2, gelu, gelu_tanh or silu; or swiglu for a gate
  --accum=MODE       accurate (default), fast or batch_invariant
  --plans=A,B,...    names, as in narrow:32x64:2; a count of the cost model's best; or all

So are whole layers of experts, with uniform routing and a SiLU gate:

  --ops=A,B,...      experts_ and fp8_block128, fp8_token, int8_token, int4_group128, mxfp4, nvfp4,
                     fp8_mxfp4 or fp8_int4; experts
  --shapes=TxExKxHxI,...  tokens, experts, top k, hidden and intermediate sizes
                     (default: four layers at five sizes of T; on the CPU, one small shape)
  --plans=A,B,...    also times each of the two grouped products by these plans
)";

namespace {

using Kind = Operation::Kind;

[[noreturn]] void refuse(const std::string& text, const std::string& needed) {
  throw std::invalid_argument("'" + text + "' is not " + needed);
}

int number(const std::string& text) {
  int value = 0;
  const char* end = text.data() + text.size();
  const auto result = std::from_chars(text.data(), end, value);
  if (result.ec != std::errc() || result.ptr != end || value < 0) refuse(text, "a whole number below 2^31");
  return value;
}

bool is_second(const std::string& text, const std::string& first, const std::string& second) {
  if (text != first && text != second) refuse(text, first + " or " + second);
  return text == second;
}

template <class Enum>
Enum named(const std::string& text, Enum first, Enum last, const char* needed) {
  for (auto index = static_cast<int>(first); index <= static_cast<int>(last); ++index) {
    if (name(static_cast<Enum>(index)) == text) return static_cast<Enum>(index);
  }
  refuse(text, needed);
}

std::vector<Operation> all_operations() {
  std::vector<Operation> all;
  for (const auto& [preset, scheme] : presets::all_with_zero_points()) {
    all.push_back(
        {std::string(preset), scheme, scheme.two_level() ? Kind::given_global_scale : Kind::quantize});
  }
  all.push_back({"fp8_static", presets::fp8_tensor, Kind::given_scale});
  all.push_back({"int8_static", presets::int8_tensor, Kind::given_scale});
  all.push_back({"nvfp4_dynamic", presets::nvfp4});
  for (const Operation& plain : std::vector(all)) {
    const auto add = [&](const char* prefix, Operation::Option option) {
      all.push_back(
          {.name = prefix + plain.name, .scheme = plain.scheme, .kind = plain.kind, .option = option});
    };
    add("transposed_", Operation::Option::transposed);
    if (plain.kind == Kind::quantize && (plain.scheme.block.rows != 1 || plain.scheme.two_level())) continue;
    all.push_back({"rms_norm_" + plain.name, plain.scheme, plain.kind, problem::Prologue::norm});
    all.push_back({"silu_" + plain.name, plain.scheme, plain.kind, problem::Prologue::gate});
    add("smoothed_", Operation::Option::smoothed);
    add("scattered_", Operation::Option::scattered);
    if (plain.kind != Kind::given_scale) add("searched_", Operation::Option::searched);
  }
  for (const auto& [preset, scheme] : presets::all_with_zero_points())
    all.push_back({"dequantize_" + std::string(preset), scheme, Kind::dequantize});
  return all;
}

void parse_operations(const std::string& text, Options& options) {
  options.operations.clear();
  options.products.clear();
  options.expert_layers.clear();
  const auto add = [](const auto& all, const std::string& part, const char* group, auto& chosen) {
    const size_t before = chosen.size();
    std::ranges::copy_if(all, std::back_inserter(chosen),
                         [&](const auto& one) { return part == group || part == one.name; });
    return chosen.size() > before;
  };
  for (const std::string& part : split(text, ',')) {
    if (!add(all_operations(), part, "all", options.operations) &&
        !add(all_products(), part, "products", options.products) &&
        !add(all_expert_layers(), part, "experts", options.expert_layers)) {
      refuse(part, "an operation");
    }
  }
}

void parse_shapes(const std::string& text, Options& options) {
  for (const std::string& part : split(text, ',')) {
    std::vector<int> sizes;
    std::ranges::transform(split(part, 'x'), std::back_inserter(sizes), number);
    if ((sizes.size() != 2 && sizes.size() != 3 && sizes.size() != 5) || std::ranges::min(sizes) == 0)
      refuse(part, "a shape such as 128x4096, 128x4096x7168 for a product, or 16x128x8x2048x768 for experts");
    if (sizes.size() == 5) {
      if (sizes[2] > sizes[1]) refuse(part, "TxExKxHxI with K at most E");
      options.expert_shapes.push_back({sizes[0], sizes[1], sizes[2], sizes[3], sizes[4]});
    }
    if (sizes.size() == 2) options.shapes.push_back({sizes[0], sizes[1]});
    if (sizes.size() == 3) options.product_shapes.push_back({sizes[0], sizes[1], sizes[2]});
  }
}

std::string checked_accum(const std::string& text) {
  if (text != "accurate" && text != "fast" && text != "batch_invariant")
    refuse(text, "accurate, fast or batch_invariant");
  return text;
}

void parse_plans(const std::string& text, Options& options) {
  options.plans_given = true;
  if (text.find(':') == std::string::npos) {
    options.best_plans = text == "all" ? SIZE_MAX : std::max(number(text), 1);
    return;
  }
  for (const std::string& part : split(text, ',')) {
    const std::optional<LinearPlan> plan = parse_plan(part);
    if (!plan) refuse(part, "a plan such as narrow:32x64:2");
    options.plans.push_back(*plan);
  }
}

// Else a shape of the wrong kind would be dropped for the standard ones.
void check_shapes(const Options& options) {
  if (options.operations.empty() && !options.shapes.empty())
    throw std::invalid_argument(
        "a product's shape has three sizes, as in 128x4096x7168, and that of experts five");
  if (options.products.empty() && !options.product_shapes.empty())
    throw std::invalid_argument("only a product's shape has three sizes; choose one with --ops");
  if (options.expert_layers.empty() && !options.expert_shapes.empty())
    throw std::invalid_argument("only the shape of experts has five sizes; choose them with --ops");
}

Variant parse_variant(const std::string& text) {
  std::vector<std::string> fields = split(text, ':');
  if (fields.size() == 3) fields.emplace_back("0");
  if (fields.size() != 4) refuse(text, "a variant such as 16:2:256");
  const int partials = number(fields[3]);
  return {text,
          {.two_pass = partials > 0,
           .width = number(fields[0]),
           .packs = number(fields[1]),
           .threads = number(fields[2]),
           .partials = partials}};
}

}  // namespace

Options parse(std::span<char*> arguments) {
  Options options;
  parse_operations("fp8_token,int8_token,fp8_group128,fp8_static,fp8_tensor", options);
  std::optional<Activation> activation;
  std::string accum = "accurate";
  int gap = 0;
  ScaleLayout layout = ScaleLayout::row_major;
  for (const std::string argument : arguments) {
    const size_t equals = argument.find('=');
    if (equals == std::string::npos || equals + 1 == argument.size())
      refuse(argument, "of the form --option=value");
    const std::string flag = argument.substr(0, equals);
    const std::string value = argument.substr(equals + 1);
    if (flag == "--ops") {
      parse_operations(value, options);
    } else if (flag == "--shapes") {
      parse_shapes(value, options);
    } else if (flag == "--gap") {
      gap = number(value);
    } else if (flag == "--plans") {
      parse_plans(value, options);
    } else if (flag == "--activation") {
      activation =
          named(value, Activation::identity, static_cast<Activation>(kActivationCount - 1), "an activation");
    } else if (flag == "--accum") {
      accum = checked_accum(value);
    } else if (flag == "--force") {
      std::ranges::transform(split(value, ','), std::back_inserter(options.variants), parse_variant);
    } else if (flag == "--dtype") {
      options.dtype = named(value, DType::fp32, DType::bf16, "bf16, fp16 or fp32");
    } else if (flag == "--layout") {
      layout = named(value, ScaleLayout::row_major, ScaleLayout::tiled_amd, "a scale layout");
    } else if (flag == "--device") {
      options.device = value == "cpu" ? Device::cpu() : Device::gpu(number(value));
    } else if (flag == "--launch") {
      options.plain_launch = is_second(value, "dependent", "plain");
    } else {
      refuse(flag, "an option");
    }
  }
  if (options.variants.empty()) options.variants.emplace_back();
  for (Variant& variant : options.variants) variant.choices.plain_launch = options.plain_launch;
  for (Operation& operation : options.operations) {
    operation.scheme.scale_layout = layout;
    operation.gap = gap;
    const Status status = validate(operation.scheme);
    if (!status.ok()) throw std::invalid_argument(operation.name + ": " + status.message());
  }
  for (Product& product : options.products) {
    if (product.a) product.a->scale_layout = layout;
    product.dtype = options.dtype;
    product.activation = activation;
    product.fast_accum = accum == "fast";
    product.batch_invariant = accum == "batch_invariant";
  }
  for (Product& layer : options.expert_layers) layer.dtype = options.dtype;
  if (!options.expert_layers.empty() &&
      (activation || accum != "accurate" || layout != ScaleLayout::row_major))
    throw std::invalid_argument("experts take no --activation, --accum or --layout");
  check_shapes(options);
  return options;
}

std::vector<ProductShape> standard_product_shapes() {
  std::vector<ProductShape> shapes;
  for (const int m : {1, 32, 128, 1024, 4096, 32768})
    shapes.insert(shapes.end(), {{m, 4096, 4096}, {m, 7168, 2048}, {m, 4096, 7168}, {m, 14336, 4096}});
  return shapes;
}

std::vector<ExpertShape> standard_expert_shapes() {
  std::vector<ExpertShape> shapes;
  for (const int t : {1, 16, 128, 1024, 8192})
    shapes.insert(
        shapes.end(),
        {{t, 128, 8, 2048, 768}, {t, 8, 2, 4096, 14336}, {t, 256, 8, 7168, 256}, {t, 32, 4, 2880, 2880}});
  return shapes;
}

// AITER's benchmark shapes, then tokenspeed's.
std::vector<std::string> split(const std::string& text, char separator) {
  std::vector<std::string> parts;
  std::istringstream stream(text);
  for (std::string part; std::getline(stream, part, separator);) parts.push_back(part);
  return parts;
}

std::vector<Product> all_products() {
  using namespace presets;
  std::vector<Product> products{{"linear_fp8_tensor", fp8_tensor, fp8_tensor},
                                {"linear_fp8_token", fp8_token, fp8_token},
                                {"linear_int8_token", int8_token, int8_token},
                                {"linear_fp8_block128", fp8_group128, fp8_block128},
                                {"linear_fp8_group128", fp8_group128, fp8_group128},
                                {"linear_fp8_mxfp4", fp8_token, mxfp4},
                                {"linear_fp8_int4", fp8_token, int4_group128},
                                {"gated_fp8_tensor", fp8_tensor, fp8_tensor, true}};
  for (const auto& [preset, scheme] : all())
    products.push_back({"weights_" + std::string(preset), {}, scheme});
  return products;
}

std::vector<Product> all_expert_layers() {
  using namespace presets;
  Scheme int4 = int4_group128;
  int4.scale_format = ScaleFormat::bf16;
  return {{"experts_fp8_block128", fp8_group128, fp8_block128},
          {"experts_fp8_token", fp8_token, fp8_token},
          {"experts_int8_token", int8_token, int8_token},
          {"experts_int4_group128", {}, int4},
          {"experts_mxfp4", {}, mxfp4},
          {"experts_fp8_mxfp4", fp8_token, mxfp4},
          {"experts_fp8_int4", fp8_token, int4},
          {"experts_nvfp4", {}, nvfp4}};
}

std::vector<Shape> standard_shapes() {
  std::vector<Shape> shapes;
  for (const int columns : {4096, 8192}) {
    for (const int rows : {1, 2, 16, 32, 64, 128, 192, 256, 512, 1024, 16384, 163840})
      shapes.push_back({rows, columns});
  }
  shapes.insert(shapes.end(), {{1, 128}, {1, 7168}, {8, 128}, {8, 7168}, {32, 1536}, {128, 7168}});
  return shapes;
}

}  // namespace narrowcast::bench

#include "bench/command_line.hpp"

#include <algorithm>
#include <charconv>
#include <sstream>
#include <stdexcept>

namespace narrowcast::bench {

const char* const kUsage = R"(usage: narrowcast-bench [options]

Checks each operation against the CPU reference, then times it beside a kernel that only moves its bytes.

  --ops=A,B,...      presets; fp8_static, int8_static, int8_token_zp, int8_group128_zp, nvfp4_dynamic; all;
                     or one of these after rms_norm_, silu_, smoothed_, scattered_, searched_,
                     transposed_ or dequantize_, where it can take that
                     (default: fp8_token, int8_token, fp8_group128, fp8_static, fp8_tensor)
  --shapes=MxK,...   default: the 30 standard shapes; on the CPU, those up to 1024 rows
  --dtype=TYPE       of the values: bf16 (default), fp16 or fp32
  --layout=LAYOUT    of the scales, as in column_major or tiled_128x4
  --gap=COUNT        of values between rows, as in a column slice (default: 0)
  --device=DEVICE    cpu, or a GPU's index (default: GPU 0 if there is one)
  --launch=MODE      dependent (default, where the GPU has it) or plain
  --force=W:P:T[:N],...  times these kernel variants: pack width, packs, threads, partial maxima; 0 is free
  --json=FILE        also writes the results, as `narrowcast bench` does
  --benchmark_out=FILE   the same in Google Benchmark's form; its other flags work too

Matrix products are checked too, and timed on their own:

  --ops=A,B,...      linear_fp8_tensor, linear_fp8_token, linear_int8_token, linear_fp8_block128,
                     linear_fp8_group128, linear_fp8_mxfp4, linear_fp8_int4; gated_fp8_tensor;
                     weights_PRESET, with 16-bit activations; products, for all of those;
                     linear_fp8_tensor_gelu, linear_fp8_tensor_silu, linear_fp8_mxfp4_fast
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
    // The cost models are fitted to this group, and know nothing of these two options.
    if (part == "products") {
      std::erase_if(options.products, [](const Product& each) { return each.activation || each.fast_accum; });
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
    } else if (flag == "--json") {
      options.json = value;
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
    if (activation) product.activation = activation;
    product.fast_accum |= accum == "fast";
    product.batch_invariant = accum == "batch_invariant";
  }
  for (Product& layer : options.expert_layers) layer.dtype = options.dtype;
  if (!options.expert_layers.empty() &&
      (activation || accum != "accurate" || layout != ScaleLayout::row_major))
    throw std::invalid_argument("experts take no --activation, --accum or --layout");
  check_shapes(options);
  return options;
}

std::vector<std::string> split(const std::string& text, char separator) {
  std::vector<std::string> parts;
  std::istringstream stream(text);
  for (std::string part; std::getline(stream, part, separator);) parts.push_back(part);
  return parts;
}

}  // namespace narrowcast::bench

#include "bench/command_line.hpp"

#include <algorithm>
#include <charconv>
#include <sstream>
#include <stdexcept>

namespace narrowcast::bench {

const char* const kUsage = R"(usage: narrowcast-bench [options]

Checks each operation against the CPU reference, then times it beside a kernel that only moves its bytes.

  --ops=A,B,...      presets; fp8_static, int8_static; nvfp4_dynamic; dequantize_PRESET; all
                     (default: fp8_token, int8_token, fp8_group128, fp8_static, fp8_tensor)
  --shapes=MxK,...   default: the 30 standard shapes; on the CPU, those up to 1024 rows
  --dtype=TYPE       of the values: bf16 (default), fp16 or fp32
  --layout=LAYOUT    of the scales, as in column_major or tiled_128x4
  --device=DEVICE    cpu, or a GPU's index (default: GPU 0 if there is one)
  --launch=MODE      dependent (default, where the GPU has it) or plain
  --force=W:P:T[:N],...  times these kernel variants: pack width, packs, threads, partial maxima; 0 is free
  --benchmark_out=FILE   also writes JSON; Google Benchmark's other flags work too
)";

namespace {

using Kind = Operation::Kind;

std::vector<std::string> split(const std::string& text, char separator) {
  std::vector<std::string> parts;
  std::istringstream stream(text);
  for (std::string part; std::getline(stream, part, separator);) parts.push_back(part);
  return parts;
}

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

template <class Enum>
Enum named(const std::string& text, Enum first, Enum last, const char* needed) {
  for (auto index = static_cast<int>(first); index <= static_cast<int>(last); ++index) {
    if (name(static_cast<Enum>(index)) == text) return static_cast<Enum>(index);
  }
  refuse(text, needed);
}

std::vector<Operation> all_operations() {
  std::vector<Operation> all;
  for (const auto& [preset, scheme] : presets::all()) {
    all.push_back(
        {std::string(preset), scheme, scheme.two_level() ? Kind::given_global_scale : Kind::quantize});
  }
  all.push_back({"fp8_static", presets::fp8_tensor, Kind::given_scale});
  all.push_back({"int8_static", presets::int8_tensor, Kind::given_scale});
  all.push_back({"nvfp4_dynamic", presets::nvfp4});
  for (const auto& [preset, scheme] : presets::all())
    all.push_back({"dequantize_" + std::string(preset), scheme, Kind::dequantize});
  return all;
}

std::vector<Operation> parse_operations(const std::string& text) {
  std::vector<Operation> all = all_operations();
  if (text == "all") return all;
  std::vector<Operation> chosen;
  for (const std::string& part : split(text, ',')) {
    const auto found = std::ranges::find(all, part, &Operation::name);
    if (found == all.end()) refuse(part, "an operation");
    chosen.push_back(*found);
  }
  return chosen;
}

Shape parse_shape(const std::string& text) {
  const std::vector<std::string> sizes = split(text, 'x');
  if (sizes.size() != 2 || number(sizes[0]) == 0 || number(sizes[1]) == 0)
    refuse(text, "a shape such as 128x4096");
  return {number(sizes[0]), number(sizes[1])};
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
  Options options{.operations = parse_operations("fp8_token,int8_token,fp8_group128,fp8_static,fp8_tensor")};
  ScaleLayout layout = ScaleLayout::row_major;
  for (const std::string argument : arguments) {
    const size_t equals = argument.find('=');
    if (equals == std::string::npos || equals + 1 == argument.size())
      refuse(argument, "of the form --option=value");
    const std::string flag = argument.substr(0, equals);
    const std::string value = argument.substr(equals + 1);
    if (flag == "--ops") {
      options.operations = parse_operations(value);
    } else if (flag == "--shapes") {
      std::ranges::transform(split(value, ','), std::back_inserter(options.shapes), parse_shape);
    } else if (flag == "--force") {
      std::ranges::transform(split(value, ','), std::back_inserter(options.variants), parse_variant);
    } else if (flag == "--dtype") {
      options.dtype = named(value, DType::fp32, DType::bf16, "bf16, fp16 or fp32");
    } else if (flag == "--layout") {
      layout = named(value, ScaleLayout::row_major, ScaleLayout::tiled_amd, "a scale layout");
    } else if (flag == "--device") {
      options.device = value == "cpu" ? Device::cpu() : Device::gpu(number(value));
    } else if (flag == "--launch") {
      if (value != "plain" && value != "dependent") refuse(value, "plain or dependent");
      options.plain_launch = value == "plain";
    } else {
      refuse(flag, "an option");
    }
  }
  if (options.variants.empty()) options.variants.emplace_back();
  for (Variant& variant : options.variants) variant.choices.plain_launch = options.plain_launch;
  for (Operation& operation : options.operations) {
    operation.scheme.scale_layout = layout;
    const Status status = validate(operation.scheme);
    if (!status.ok()) throw std::invalid_argument(operation.name + ": " + status.message());
  }
  return options;
}

// AITER's benchmark shapes, then tokenspeed's.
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

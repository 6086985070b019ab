// Reads the lists of operations and shapes that the binary shares with the Python package.
#include <algorithm>
#include <iterator>
#include <sstream>
#include <stdexcept>

#include "bench/command_line.hpp"

// CMake writes this from operations.txt and shapes.txt.
#include <lists_text.hpp>

namespace narrowcast::bench {
namespace {

using Words = std::vector<std::string>;

// The other words of each line that starts with that one.
std::vector<Words> lines(const char* text, const std::string& first_word) {
  std::vector<Words> found;
  for (const std::string& line : split(text, '\n')) {
    std::istringstream stream(line);
    if (std::string word; stream >> word && word == first_word)
      found.emplace_back(std::istream_iterator<std::string>(stream), std::istream_iterator<std::string>());
  }
  return found;
}

std::vector<std::vector<int64_t>> listed(const std::string& list) {
  std::vector<std::vector<int64_t>> entries;
  for (const Words& words : lines(kShapesText, list)) {
    for (const std::string& entry : words) {
      std::ranges::transform(split(split(entry, '=').back(), 'x'), std::back_inserter(entries.emplace_back()),
                             [](const std::string& size) { return std::stol(size); });
    }
  }
  return entries;
}

Scheme scheme_named(const std::string& text) {
  const Words parts = split(text, '/');
  const auto preset = std::ranges::find(presets::all(), parts.front(), &presets::Named::name);
  if (preset == presets::all().end()) throw std::logic_error("operations.txt names no preset in " + text);
  Scheme scheme = preset->scheme;
  if (parts.back() == "zero_point") scheme.zero_point = true;
  if (parts.back() == "bf16") scheme.scale_format = ScaleFormat::bf16;
  return scheme;
}

Operation prefixed(Operation operation, const std::string& prefix) {
  using Option = Operation::Option;
  operation.name = prefix + "_" + operation.name;
  if (prefix == "dequantize") operation.kind = Operation::Kind::dequantize;
  if (prefix == "rms_norm") operation.prologue = problem::Prologue::norm;
  if (prefix == "silu") operation.prologue = problem::Prologue::gate;
  if (prefix == "transposed") operation.option = Option::transposed;
  if (prefix == "smoothed") operation.option = Option::smoothed;
  if (prefix == "scattered") operation.option = Option::scattered;
  if (prefix == "searched") operation.option = Option::searched;
  return operation;
}

std::vector<Product> products_of(const std::string& kind) {
  std::vector<Product> products;
  for (const Words& words : lines(kOperationsText, kind)) {
    const std::string& option = words.at(4);
    Product product{.name = words[0],
                    .a = words[2] == "-" ? std::nullopt : std::optional(scheme_named(words[2])),
                    .w = scheme_named(words[3]),
                    .gated = option == "gated",
                    .fast_accum = option == "fast_accum"};
    for (int index = 0; index < kActivationCount; ++index) {
      if (name(static_cast<Activation>(index)) == option) product.activation = static_cast<Activation>(index);
    }
    products.push_back(product);
  }
  return products;
}

}  // namespace

std::vector<Operation> all_operations() {
  std::vector<Operation> all;
  for (const Words& words : lines(kOperationsText, "quantize")) {
    Operation plain{words.at(0), scheme_named(words.at(1))};
    if (words.at(2) == "scale") plain.kind = Operation::Kind::given_scale;
    if (words.at(2) == "global_scale") plain.kind = Operation::Kind::given_global_scale;
    all.push_back(plain);
    for (const std::string& prefix : split(words.at(3), ',')) all.push_back(prefixed(plain, prefix));
  }
  return all;
}

std::vector<Product> all_products() {
  std::vector<Product> products = products_of("linear");
  const std::vector<Operation> quantizers = all_operations();
  for (const Words& names : lines(kOperationsText, "weights")) {
    for (const Operation& each : quantizers) {
      if (std::ranges::count(names, each.name) > 0)
        products.push_back({"weights_" + each.name, {}, each.scheme});
    }
  }
  return products;
}

std::vector<Product> all_expert_layers() { return products_of("experts"); }

std::vector<Shape> standard_shapes() {
  std::vector<Shape> shapes;
  for (const auto& sizes : listed("standard")) shapes.push_back({sizes.at(0), sizes.at(1)});
  return shapes;
}

std::vector<ProductShape> standard_product_shapes() {
  std::vector<ProductShape> shapes;
  for (const char* list : {"decode", "prefill"}) {
    for (const auto& m : listed(list)) {
      for (const auto& layer : listed("layers")) shapes.push_back({m.at(0), layer.at(0), layer.at(1)});
    }
  }
  return shapes;
}

std::vector<ExpertShape> standard_expert_shapes() {
  std::vector<ExpertShape> shapes;
  for (const auto& tokens : listed("tokens")) {
    for (const auto& layer : listed("experts"))
      shapes.push_back({tokens.at(0), layer.at(0), layer.at(1), layer.at(2), layer.at(3)});
  }
  return shapes;
}

}  // namespace narrowcast::bench

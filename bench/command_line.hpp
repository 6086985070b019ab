#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "narrowcast/narrowcast.hpp"
#include "narrowcast/plan/plan.hpp"
#include "support/made_up.hpp"

namespace narrowcast::bench {

struct Operation {
  enum class Kind : uint8_t { quantize, given_scale, given_global_scale, dequantize };
  enum class Option : uint8_t { none, smoothed, searched, scattered, transposed };

  std::string name;
  Scheme scheme;
  Kind kind = Kind::quantize;
  problem::Prologue prologue = problem::Prologue::none;  // a shape is then that of the input
  int64_t gap = 0;                                       // values between two rows
  Option option = Option::none;
};

struct Shape {
  int64_t rows = 0;
  int64_t columns = 0;
};

struct ProductShape {
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
};

struct ExpertShape {
  int64_t tokens = 0;
  int64_t experts = 0;
  int64_t k = 0;
  int64_t hidden = 0;
  int64_t intermediate = 0;

  int64_t slots() const { return tokens * k; }
};

struct Product {
  std::string name;
  std::optional<Scheme> a;  // none for weight-only
  Scheme w;
  bool gated = false;  // and to FP8
  DType dtype = DType::bf16;
  std::optional<Activation> activation{};  // which comes with a bias
  bool fast_accum = false;
  bool batch_invariant = false;

  DType out_dtype() const { return gated ? DType::e4m3 : dtype; }

  support::MadeUpProduct made_up(ProductShape shape, bool prepacked) const {
    return {.a = a,
            .w = w,
            .m = shape.m,
            .n = shape.n,
            .k = shape.k,
            .values = dtype,
            .out_dtype = out_dtype(),
            .prepacked = prepacked,
            .gated = gated,
            .fast_accum = fast_accum,
            .batch_invariant = batch_invariant};
  }
};

struct Variant {
  std::string name;  // empty for the planner's own choice
  plan::Choices choices{};
};

struct Options {
  std::vector<Operation> operations{};
  std::vector<Shape> shapes{};  // empty for the standard ones
  std::vector<Variant> variants{};
  std::vector<Product> products{};
  std::vector<ProductShape> product_shapes{};  // empty for the standard ones
  std::vector<LinearPlan> plans{};             // empty for the cost model's choice
  size_t best_plans = 1;                       // if so, how many of its best
  bool plans_given = false;
  std::vector<Product> expert_layers{};
  std::vector<ExpertShape> expert_shapes{};  // empty for the standard ones
  DType dtype = DType::bf16;
  std::optional<Device> device{};
  bool plain_launch = false;
  std::string json{};  // a file's name, or empty
};

extern const char* const kUsage;

// Takes what Google Benchmark has left. Throws std::invalid_argument.
Options parse(std::span<char*> arguments);

std::vector<std::string> split(const std::string& text, char separator);

std::vector<Operation> all_operations();
std::vector<Product> all_products();
std::vector<Product> all_expert_layers();
std::vector<Shape> standard_shapes();
std::vector<ProductShape> standard_product_shapes();
std::vector<ExpertShape> standard_expert_shapes();

}  // namespace narrowcast::bench

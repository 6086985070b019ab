// Describes a matrix product by value, and runs it on any device under any plan.
#pragma once

#include <functional>
#include <optional>
#include <ostream>
#include <vector>

#include "narrowcast/problem/linear.hpp"
#include "tests/cpp/harness.hpp"
#include "tests/cpp/random_cases.hpp"
#include "tests/cpp/stored.hpp"

namespace narrowcast::test {

using CellValues = std::function<float(int64_t row, int64_t column)>;
inline CellValues all(float value) {
  return [value](int64_t, int64_t) { return value; };
}

struct Side {
  Result q{};
  DType plain = DType::none;  // if set, `q.data` is a bare tensor of this type
  bool transposed = false;
  bool prepacked = false;
  Placement placement{};

  static Side of(const Scheme& scheme, const Dims& shape, const CellValues& codes,
                 const CellValues& scales = all(1), const CellValues& zero_points = all(0));
  static Side of(DType dtype, const Dims& shape, const CellValues& values);
};

struct Segments {
  std::vector<int32_t> starts{};
  std::vector<int32_t> counts{};
  std::optional<std::vector<int32_t>> sources{};
};

Values integers(const std::vector<int32_t>& values);

struct Product {
  Side a{};
  Side w{};
  std::optional<Side> w_up{};
  DType out_dtype = DType::fp32;
  Placement out_placement{};
  Values bias{};
  Values bias_up{};
  Values out_scale{};
  Values out_offset{};
  LinearOptions options{};             // without its tensors
  std::optional<Segments> segments{};  // for a grouped product
};

std::ostream& operator<<(std::ostream& stream, const Product& product);

// Copies operands to a device, and keeps them there.
class Placer {
 public:
  explicit Placer(Device device) : device_(device) {}

  Factor place(const Side& side);

  // As a vector or, given `matrices`, as that many rows.
  TensorView place(const Values& values, std::optional<int64_t> matrices = {});

 protected:
  Device device_;

 private:
  std::vector<Stored> quantized_;
  std::vector<Rows> tensors_;
  std::vector<Buffer> prepacked_;
};

class PlacedProduct : Placer {
 public:
  PlacedProduct(Device device, const Product& product);

  // On the CPU, one empty plan.
  std::vector<std::optional<LinearPlan>> plans() const;

  // The values of the output, or of its codes.
  std::vector<float> run(std::optional<LinearPlan> plan = {}, const plan::Choices& choices = {},
                         const TuningTable* tuning = nullptr) const;
  LinearSurvey survey() const;

  // As the planner gets it. Its output is gone, so it must not be run.
  problem::Linear problem() const;

 private:
  Rows new_output() const;
  size_t workspace_size() const;

  const Product& product_;
  std::vector<Factor> factors_;
  LinearOptions options_;
  SegmentsView segments_;
};

// NaN matches NaN. `tolerance` is a share of each expected magnitude, and `slack` is absolute.
::testing::AssertionResult close_to(const std::vector<float>& actual, const std::vector<float>& expected,
                                    double tolerance = 0, double slack = 0);

// Every plan must give `expected`.
void expect_product(Device device, const Product& product, const std::vector<float>& expected,
                    double tolerance = 0, double slack = 0);

// Small integers and power-of-two scales, so that every plan must give the exact answer.
Side small_integers(Random& random, const Scheme& scheme, const Dims& shape);
Values small_integers(Random& random, DType dtype, int64_t count);

// Adds a random gate, biases, exact activation and output.
void add_random_epilogue(Random& random, Product& product);

// Makes a product of [rows, K] and [E, N, K] a grouped one, in any of the layouts of rows. Some segments are
// empty, and per-tensor and global scales may become one for each expert.
void add_random_segments(Random& random, Product& product);

// Products of `m` tokens that, between them, every compiled matmul, dense or else grouped, can run.
std::vector<Product> products_for_every_kernel(Random& random, int64_t m, bool grouped);

// The simulator is too slow for real sizes.
bool is_simulated(Device device);

inline const CellValues kOnes = all(1);

// For tests of products whose answers are known.
class KnownProducts : public OnDevice {
 protected:
  static void expect(const Product& product, const CellValues& expected, double tolerance = 0,
                     double slack = 0) {
    const Dims shape{product.a.q.shape[0], product.w.q.shape[0]};
    expect_product(device(), product, floats_of(DType::fp32, Side::of(DType::fp32, shape, expected).q.data),
                   tolerance, slack);
  }

  // The real size, except on the simulator.
  static int64_t size(int64_t real, int64_t simulated) { return is_simulated(device()) ? simulated : real; }
};

}  // namespace narrowcast::test

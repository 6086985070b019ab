// One matrix product on one shape: its buffers, its check and its timing.
#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "bench/operand.hpp"

namespace narrowcast::bench {

class ProductWorkload {
 public:
  ProductWorkload(Device device, Product product, ProductShape shape);

  // The cost model's choice comes first. The CPU has none.
  static std::vector<LinearPlan> plans(Device device, const Product& product, ProductShape shape);

  // Throws if the output's last corner differs from the reference's.
  void check(const std::optional<LinearPlan>& plan, const plan::Choices& choices);

  // In microseconds for one call.
  double time(const std::optional<LinearPlan>& plan, const plan::Choices& choices) const;

  double operations() const;
  size_t bytes_moved() const;

 private:
  ProductWorkload(Device device, Product product, ProductShape shape, int64_t first_m, int64_t first_n);
  TensorView out(size_t call) const;
  LinearOptions options(const std::optional<LinearPlan>& plan) const;
  void run(const std::optional<LinearPlan>& plan, const plan::Choices& choices, size_t call) const;
  std::vector<float> read_corner(int64_t first_m, int64_t first_n) const;

  Device device_;
  Product product_;
  ProductShape shape_;
  support::gpu::Stream stream_;
  Operand a_;
  Operand w_;  // if gated, its copies take turns as the gate and the up projection
  Rotation out_;
  support::Buffer bias_;
  support::Buffer workspace_;
  std::vector<float> expected_;
};

}  // namespace narrowcast::bench

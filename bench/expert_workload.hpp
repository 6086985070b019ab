// A layer of experts on one shape, and its two products: their buffers, their checks and their timing.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "bench/operand.hpp"

namespace narrowcast::bench {

class ExpertWorkload {
 public:
  enum class Part : uint8_t { layer, up, down };

  ExpertWorkload(Device device, Product product, ExpertShape shape);

  // Those of a product, with the cost model's choice first. The CPU has none.
  std::vector<LinearPlan> plans(Part part) const;

  // Throws if the last channels of the first or last token's rows differ from the reference's.
  void check(Part part, const std::optional<LinearPlan>& plan, const plan::Choices& choices) const;

  // In microseconds for one call.
  double time(Part part, const std::optional<LinearPlan>& plan, const plan::Choices& choices) const;

  double operations(Part part) const;
  // Of the chosen experts' weights.
  double bytes_moved(Part part) const;

 private:
  struct Routing {
    Routing(Device device, const ExpertShape& shape, std::vector<int32_t> choices);

    std::vector<int32_t> experts;  // of each slot
    support::Buffer ids;
    support::Buffer sorted;
    SegmentsView segments;
  };

  // A slot that the checks look at.
  struct Sample {
    int64_t token = 0;
    int64_t expert = 0;
    int64_t row = 0;
  };

  void draw_routings();
  void work_out_expected();
  std::vector<float> by_reference(Part part, const Sample& sample) const;
  std::vector<float> read_samples(Part part) const;

  ExpertLayer layer() const;
  ExpertIds ids(size_t call) const;
  TensorView view(const support::Buffer& buffer, int64_t columns) const;
  const support::Buffer& output(Part part) const;
  void run(Part part, const std::optional<LinearPlan>& plan, const plan::Choices& choices, size_t call) const;

  Device device_;
  Product product_;
  ExpertShape shape_;
  support::gpu::Stream stream_;
  Operand gate_;
  Operand up_;
  Operand down_;
  support::Buffer x_;
  support::Buffer weights_;
  support::Buffer hidden_;
  support::Buffer rows_;
  support::Buffer out_;
  support::Buffer workspace_;
  Operand input_;
  std::unique_ptr<Operand> down_input_;  // the first routing's hidden values
  std::vector<Routing> routings_;
  std::vector<Sample> samples_;
  std::array<std::vector<float>, 3> expected_;  // for each part
};

}  // namespace narrowcast::bench

// Plans for the operations that reduce nothing.
#include <algorithm>

#include "narrowcast/formats/element.hpp"
#include "narrowcast/formats/scalar.hpp"
#include "narrowcast/plan/plan.hpp"
#include "plan/select.hpp"

namespace narrowcast::plan {
namespace {

template <class Args, class Problem>
Launch<Args> over_elements(const Problem& problem, size_t instance, uint32_t rows, uint32_t columns,
                           const DeviceFacts& facts, const Choices& choices) {
  Launch<Args> launch{instance, block_threads(256, facts, choices), Args{problem}};
  spread(launch, rows, formats::ceil_div(columns, kInstances[instance].width));
  return launch;
}

}  // namespace

Launch<kernels::DequantizeArgs> make(const problem::Dequantize& problem, const DeviceFacts& facts,
                                     const Choices& choices) {
  const uint32_t rows = problem.rows;
  const uint32_t columns = problem.columns;
  const int packs = fills_device(int64_t{rows} * columns, facts) ? 2 : 1;
  Instance wish{Family::dequantize, 16 / size_of(problem.dtype), packs, problem.dtype, problem.format};
  if (problem.scales.zero_point) wish.output = Output::zero_points;
  int max_width = 0;
  for (const ScaleFormat format : {ScaleFormat::fp32, ScaleFormat::e4m3, ScaleFormat::e8m0}) {
    if (formats::scale_dtype(format) != problem.scales.scale.dtype) continue;
    if (problem.offset) continue;
    wish.scale_format = format;
    max_width = std::min(aligned_width(problem.codes, rows, columns, formats::code_bits(problem.format)),
                         aligned_width(problem.out, rows, columns, 8 * size_of(problem.dtype)));
  }
  return over_elements<kernels::DequantizeArgs>(problem, select(wish, max_width, choices), rows, columns,
                                                facts, choices);
}

Launch<kernels::CopyScalesArgs> make(const problem::CopyScales& problem, const DeviceFacts& facts,
                                     const Choices& choices) {
  return over_elements<kernels::CopyScalesArgs>(problem, select({Family::copy_scales, 1, 1}, 0, choices),
                                                problem.to_grid.padded_rows, problem.to_grid.padded_columns,
                                                facts, choices);
}

Launch<kernels::FnuzCodesArgs> make(const problem::FnuzCodes& problem, const DeviceFacts& facts,
                                    const Choices& choices) {
  return over_elements<kernels::FnuzCodesArgs>(problem, select({Family::fnuz_codes, 8, 1}, 0, choices),
                                               problem.rows, problem.columns, facts, choices);
}

Launch<kernels::PrepackArgs> make(const problem::Prepack& problem) {
  const auto blocks_for = [](uint64_t count) {
    return (count + kernels::kPrepackThreads - 1) / kernels::kPrepackThreads;
  };
  kernels::PrepackArgs args{.problem = problem};
  args.first_for_scales = problem.unpack ? 0 : blocks_for(problem.row_exponents);
  args.first_for_codes = args.first_for_scales + blocks_for(problem.scales);
  args.runs =
      formats::ceil_div(formats::code_bytes(problem.plain.format, problem.k), kernels::kPrepackRowBytes);
  args.grid.blocks = args.first_for_codes + uint64_t{problem.batches} * args.runs *
                                                formats::ceil_div(problem.n, formats::kPanelRows);
  return {.threads = kernels::kPrepackThreads,
          .args = args,
          .shared_bytes = formats::kPanelRows * kernels::kPrepackPitch};
}

Launch<kernels::ExpandArgs> make(const problem::Expand& problem) {
  const auto runs = static_cast<uint32_t>(formats::ceil_div(problem.w.panels.units, kernels::kExpandUnits));
  const auto blocks = static_cast<uint64_t>(runs * formats::ceil_div(problem.rows, formats::kPanelRows));
  const std::span orders(kernels::kUnitOrders);
  return {.instance = static_cast<size_t>(std::find(orders.begin(), orders.end() - 1, problem.w.format) -
                                          orders.begin()),
          .threads = kernels::kExpandThreads,
          .args = {.grid = {.blocks = blocks}, .runs = formats::IndexDivisor(runs), .problem = problem}};
}

}  // namespace narrowcast::plan

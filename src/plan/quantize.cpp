// Plans for quantize, cast and amax.
#include <algorithm>
#include <bit>
#include <cstdint>
#include <memory>
#include <utility>

#include "narrowcast/device/isa.hpp"
#include "narrowcast/formats/element.hpp"
#include "narrowcast/formats/scalar.hpp"
#include "narrowcast/plan/plan.hpp"
#include "plan/quantize_args.hpp"
#include "plan/quantize_kernel.hpp"
#include "plan/select.hpp"

namespace narrowcast::plan {
namespace {

using formats::BlockKind;
using formats::ceil_div;
using problem::Prologue;
using Step = QuantizePlan::Step;

int64_t elements(const problem::Quantize& problem) { return int64_t{problem.x.rows} * problem.x.columns; }

bool computes_global_scale(const problem::Quantize& problem) {
  return problem.scheme.two_level() && !problem.given.global_scale;
}

// Under one scale a dense tensor is one long row, whatever its width. So is an empty one, whose scale still
// needs a thread to write it.
problem::Quantize flattened(problem::Quantize problem) {
  problem::Source& x = problem.x;
  const int64_t count = elements(problem);
  const bool dense_codes =
      problem.codes.data == nullptr ||
      problem.codes.row_bytes * 8 == int64_t{x.columns} * formats::code_bits(problem.scheme.format);
  const bool dense = x.values.row_bytes == int64_t{x.columns} * size_of(x.dtype) && dense_codes &&
                     x.num_rows == nullptr && !x.channel_scale && x.prologue == Prologue::none &&
                     !x.transposed && !problem.scatter;
  if (count == 0 || (dense && count <= INT32_MAX)) {
    x.rows = 1;
    x.columns = static_cast<uint32_t>(count);
    x.num_rows = nullptr;
    problem.scatter = {};
  }
  return problem;
}

// So is a dense tensor of whole groups, whose row-major scales are then one row too.
problem::Quantize with_groups_flattened(const problem::Quantize& problem) {
  const auto group = static_cast<uint32_t>(problem.scheme.block.columns);
  if (problem.scale_grid.layout != ScaleLayout::row_major || problem.x.columns % group != 0 ||
      problem.importance.values || problem.scatter)
    return problem;
  problem::Quantize flat = flattened(problem);
  flat.scale_grid = {ScaleLayout::row_major, flat.x.rows, flat.x.columns / group};
  return flat;
}

// The same values in the order of memory, for a measure that does not depend on their order.
problem::Quantize values_alone(problem::Quantize problem) {
  problem::Source& x = problem.x;
  problem.codes = {};
  if (x.transposed && x.num_rows == nullptr && !x.channel_scale) {
    std::swap(x.rows, x.columns);
    x.transposed = false;
  }
  return flattened(problem);
}

class Planner {
 public:
  Planner(std::byte* workspace, const DeviceFacts& facts, const Choices& choices)
      : facts_(facts), choices_(choices) {
    void* start = workspace;
    size_t room = kPartialsBytes;
    if (start != nullptr) partials_ = static_cast<uint32_t*>(std::align(16, 1, start, room));
  }

  QuantizePlan plan(problem::Quantize problem) {
    if (elements(problem) == 0) problem.x.prologue = Prologue::none;
    if (computes_global_scale(problem)) {
      add_global_scale(problem);
      problem.given.global_scale = problem.out.global_scale;
      problem.out.global_scale = {};
    }
    if (problem.blocks.kind == BlockKind::tensor) problem = flattened(problem);
    if (problem.blocks.kind == BlockKind::group) problem = with_groups_flattened(problem);

    const bool given = problem.is_static() || problem.has_block_amax();
    const bool two_passes = !given && problem.blocks.kind == BlockKind::tensor && !fits_one_block(problem);
    // A global scale's partial maxima serve again.
    if (two_passes && partial_count_ == 0) add_partials(values_alone(problem));
    if (problem.x.transposed && try_transposed(problem)) return plan_;

    if (problem.x.rows == 0 || problem.scale_grid.rows == 0 || problem.scale_grid.columns == 0) {
      add_global_scale_copy(problem);
    } else if (problem.importance.values) {
      add_searched(problem);
    } else if (problem.x.prologue == Prologue::norm) {
      if (!try_short_normalized(problem)) add_normalized(problem);
    } else if (given || two_passes) {
      add_given(problem);
    } else if (problem.blocks.kind == BlockKind::tile) {
      add_tiles(problem);
    } else if (problem.blocks.kind == BlockKind::group || problem.x.columns <= 8U * facts_.wave_size) {
      add_groups(problem);
    } else {
      add_rows(problem);
    }
    return plan_;
  }

 private:
  int pack_width(const problem::Quantize& problem) const {
    return fills_device(elements(problem), facts_) ? 16 : 8;
  }

  // Waves that share a scheduler take turns, but blocks start one by one.
  uint32_t threads_for_packs(const problem::Quantize& problem) const {
    const bool few = elements(problem) <= int64_t{8} * 128 * (facts_.multiprocessors / 2);
    return block_threads(few ? 128 : 256, facts_, choices_);
  }

  bool fits_one_block(const problem::Quantize& problem) const {
    return !choices_.two_pass && problem.x.rows == 1 && problem.x.num_rows == nullptr &&
           problem.x.columns <= 32 * device::kMaxThreads;
  }

  Step start(const problem::Quantize& problem, Family family, int width, int packs) const {
    return start(problem, family, width, packs, choices_);
  }

  Step start(const problem::Quantize& problem, Family family, int width, int packs,
             const Choices& choices) const {
    Step step{kernel_for(problem, {family, width, packs}, facts_, choices), 0, quantize_args(problem)};
    step.args.partials = partials_;
    step.args.partial_count = partial_count_;
    return step;
  }

  // A few rows can have far more padding than scales, so the padding gets threads of its own.
  void add_with_padding(Step step) {
    const auto padding_blocks =
        static_cast<uint64_t>(ceil_div(static_cast<int64_t>(step.args.padding.cells), step.threads));
    step.args.grid.blocks += std::min<uint64_t>(padding_blocks, uint64_t{2} * facts_.multiprocessors);
    plan_.add(step);
  }

  // That share the scale of a group or a row, where each has `width` values.
  static uint32_t lanes_for(const problem::Quantize& problem, int width) {
    const bool grouped = problem.blocks.kind == BlockKind::group;
    const int64_t span = grouped ? problem.scheme.block.columns : problem.x.columns;
    return std::bit_ceil(static_cast<uint32_t>(ceil_div(span, width)));
  }

  void add_by_lanes(Step step, const problem::Quantize& problem, uint32_t lanes, uint32_t threads) {
    step.args.lanes_log2 = std::countr_zero(lanes);
    step.threads = threads;
    spread(step, problem.x.rows, int64_t{problem.scale_grid.columns} * lanes);
    add_with_padding(step);
  }

  void add_groups(const problem::Quantize& problem) {
    const Step step = start(problem, Family::groups, pack_width(problem), 1);
    add_by_lanes(step, problem, lanes_for(problem, kInstances[step.instance].width),
                 threads_for_packs(problem));
  }

  void add_searched(const problem::Quantize& problem) {
    add_by_lanes(start(problem, Family::searched, problem::kErrorRun, 1), problem,
                 std::min(lanes_for(problem, problem::kErrorRun), problem::kErrorSums),
                 kernels::kSearchThreads);
  }

  bool try_transposed(const problem::Quantize& problem) {
    constexpr int64_t kTile = formats::kTileSize;
    const problem::Source& x = problem.x;
    if (x.num_rows != nullptr || problem.importance.values || problem.has_block_amax() ||
        problem.scheme.block.columns > kTile || elements(problem) == 0)
      return false;
    Step step = start(problem, Family::transposed, 8, 8);
    if (kInstances[step.instance].family != Family::transposed) return false;
    const bool by_row = problem.blocks.kind == BlockKind::token;
    const int64_t across = ceil_div(x.columns, kTile);
    const int64_t rounds = ceil_div(32 * across, kernels::kTransposedThreads);
    const int64_t teams = by_row ? ceil_div(across, rounds) : kTile / kernels::kTransposedRows;
    step.threads = block_threads(32 * teams, facts_, {});
    step.args.lanes_log2 = std::countr_zero(lanes_for(problem, 8));
    step.args.slots_per_row = formats::IndexDivisor(by_row ? 1 : across);
    step.args.grid.blocks =
        by_row ? ceil_div(x.rows, kernels::kTransposedRows) : ceil_div(x.rows, kTile) * across;
    add_with_padding(step);
    return true;
  }

  // Adds a kernel with a block of threads for each `size` elements, unless it cannot take that many.
  bool try_regions(Step step, int64_t size, uint64_t blocks) {
    const Instance& kernel = kInstances[step.instance];
    const int64_t needed = ceil_div(size, int64_t{kernel.width} * kernel.packs);
    if (!kernel.rereads() && needed > device::kMaxThreads) return false;
    step.threads = block_threads(needed, facts_, choices_);
    if (!kernel.rereads()) step.threads = std::max(step.threads, block_threads(needed, facts_, {}));
    step.args.grid.blocks = blocks;
    plan_.add(step);
    return true;
  }

  void add_rows(const problem::Quantize& problem) {
    const int64_t rows = problem.x.rows;
    const int64_t columns = problem.x.columns;
    const bool few = rows <= facts_.multiprocessors;
    if (few && columns > 2048 && !choices_.whole_rows) {
      int slices = columns > 16384 ? 8 : 4;
      while (slices > 2 && rows * slices > facts_.multiprocessors) slices /= 2;
      const Step step = start(problem, Family::row_slices, 8, slices);
      const Instance& kernel = kInstances[step.instance];
      if (kernel.family == Family::row_slices && try_regions(step, columns, rows * kernel.packs)) return;
    }
    if (try_regions(start(problem, Family::rows, few && columns <= 2048 ? 8 : 16, 1), columns, rows)) return;
    if (try_regions(start(problem, Family::rows, 8, 4, {.general = choices_.general}), columns, rows)) return;
    try_regions(start(problem, Family::rows, 8, 1, {.general = true}), columns, rows);
  }

  bool try_short_normalized(const problem::Quantize& problem) {
    if (problem.x.columns > kernels::kShortRow || choices_.whole_rows) return false;
    Step step = start(problem, Family::short_normalized, 8, 2);
    if (kInstances[step.instance].family != Family::short_normalized) return false;
    const uint32_t lanes = std::bit_ceil(static_cast<uint32_t>(ceil_div(problem.x.columns, 16)));
    step.args.lanes_log2 = std::countr_zero(std::min(lanes_for(problem, 16), lanes));
    step.args.slots_per_row = formats::IndexDivisor(lanes);
    step.threads = block_threads(256, facts_, choices_);
    step.args.grid.blocks = ceil_div(int64_t{problem.x.rows} * lanes, step.threads);
    plan_.add(step);
    return true;
  }

  // The block's size sets the order of the sum, so it follows from the row's length alone.
  void add_normalized(const problem::Quantize& problem) {
    const int64_t needed = ceil_div(problem.x.columns, 16);
    Step step = start(problem, Family::normalized, 8, 2,
                      {.general = choices_.general || needed > device::kMaxThreads});
    step.args.lanes_log2 =
        std::countr_zero(static_cast<uint32_t>(std::max(problem.scheme.block.columns, 8) / 8));
    step.threads = block_threads(needed, facts_, {});
    step.args.grid.blocks = problem.x.rows;
    // Blocks of one row would race to add to a residual.
    const bool may_slice = kInstances[step.instance].input == Input::norm && !choices_.whole_rows;
    while (may_slice && kernels::kSliceThreads << step.args.log2_slices < step.threads &&
           std::cmp_less_equal(2 * step.args.grid.blocks, facts_.multiprocessors)) {
      ++step.args.log2_slices;
      step.args.grid.blocks *= 2;
    }
    add_with_padding(step);
  }

  void add_tiles(const problem::Quantize& problem) {
    const formats::ScaleGrid& grid = problem.scale_grid;
    Step step = start(problem, Family::tiles, 16, 2);
    step.args.slots_per_row = formats::IndexDivisor(grid.columns);
    try_regions(step, int64_t{formats::kTileSize} * formats::kTileSize, uint64_t{grid.rows} * grid.columns);
  }

  // An empty row still has a slot, to write its scale.
  static void spread_over_elements(Step& step, const problem::Quantize& problem) {
    spread(step, problem.x.rows,
           std::max<int64_t>(1, ceil_div(problem.x.columns, kInstances[step.instance].width)));
  }

  void add_given(const problem::Quantize& problem) {
    const Family family = problem.is_static() ? Family::given_scale : Family::given_amax;
    Step step = start(problem, family, pack_width(problem), 1);
    step.threads = threads_for_packs(problem);
    spread_over_elements(step, problem);
    add_with_padding(step);
  }

  // A block on each multiprocessor, with the least work for each thread that covers the tensor.
  void add_partials(const problem::Quantize& problem) {
    const int64_t most = std::min<int64_t>(choices_.partials > 0 ? choices_.partials : facts_.multiprocessors,
                                           kernels::kMaxPartials);
    const int64_t packs_per_block = ceil_div(elements(problem), 8 * most);
    const auto packs =
        static_cast<int>(std::clamp<int64_t>(ceil_div(packs_per_block, device::kMaxThreads), 1, 4));
    Step step = start(problem, Family::partials, 8, packs == 3 ? 4 : packs);
    step.threads = block_threads(
        std::max<int64_t>(ceil_div(packs_per_block, kInstances[step.instance].packs), 128), facts_, choices_);
    spread_over_elements(step, problem);
    const int64_t count = std::min(static_cast<int64_t>(step.args.grid.blocks), most);
    partial_count_ = static_cast<uint32_t>(formats::round_up(count, kernels::kPartialsPerLoad));
    step.args.grid.blocks = step.args.partial_count = partial_count_;
    plan_.add(step);
  }

  // A problem with one scale and no elements, for a kernel that only writes that scale.
  static problem::Quantize scale_alone() { return {.x = {.rows = 1}}; }

  // A global scale is a per-tensor fp32 scale, for codes that reach as far as the block scales take them.
  void add_global_scale(const problem::Quantize& problem) {
    if (!problem.amax) add_partials(values_alone(problem));
    problem::Quantize global = scale_alone();
    global.scheme.code_max = problem.largest_block_scale() * formats::code_max(problem.scheme);
    global.scheme.amax_limit = problem.scheme.amax_limit;
    global.amax = problem.amax;
    global.out.scale = problem.out.global_scale;
    add_given(global);
  }

  void add_global_scale_copy(const problem::Quantize& problem) {
    if (!problem.out.global_scale) return;
    problem::Quantize copy = scale_alone();
    copy.given.scale = problem.given.global_scale;
    copy.out.scale = problem.out.global_scale;
    add_given(copy);
  }

  const DeviceFacts& facts_;
  const Choices& choices_;
  uint32_t* partials_ = nullptr;
  uint32_t partial_count_ = 0;
  QuantizePlan plan_;
};

}  // namespace

QuantizePlan make(const problem::Quantize& problem, std::byte* workspace, const DeviceFacts& facts,
                  const Choices& choices) {
  return Planner(workspace, facts, choices).plan(problem);
}

}  // namespace narrowcast::plan

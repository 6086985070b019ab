// Plans for quantize, cast and amax.
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <memory>

#include "narrowcast/device/isa.hpp"
#include "narrowcast/formats/element.hpp"
#include "narrowcast/formats/scalar.hpp"
#include "narrowcast/plan/plan.hpp"
#include "plan/quantize_args.hpp"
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
                     x.num_rows == nullptr && !x.channel_scale && x.prologue == Prologue::none;
  if (count == 0 || (dense && count <= INT32_MAX)) {
    x.rows = 1;
    x.columns = static_cast<uint32_t>(count);
    x.num_rows = nullptr;
  }
  return problem;
}

// So is a dense tensor of whole groups, whose row-major scales are then one row too.
problem::Quantize with_groups_flattened(const problem::Quantize& problem) {
  const auto group = static_cast<uint32_t>(problem.scheme.block.columns);
  if (problem.scale_grid.layout != ScaleLayout::row_major || problem.x.columns % group != 0) return problem;
  problem::Quantize flat = flattened(problem);
  flat.scale_grid = {ScaleLayout::row_major, flat.x.rows, flat.x.columns / group};
  return flat;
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

    if (problem.scale_grid.rows == 0 || problem.scale_grid.columns == 0) {
      add_global_scale_copy(problem);
    } else if (problem.x.prologue == Prologue::norm) {
      add_normalized(problem);
    } else if (problem.is_static() || problem.has_block_amax()) {
      add_given(problem);
    } else if (problem.blocks.kind == BlockKind::tile) {
      add_tiles(problem);
    } else if (problem.blocks.kind == BlockKind::tensor && !fits_one_block(problem)) {
      if (partial_count_ == 0) add_partials(problem);  // else the global scale's serve again
      add_given(problem);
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

  bool fits_one_block(const problem::Quantize& problem) const {
    return !choices_.two_pass && problem.x.rows == 1 && problem.x.num_rows == nullptr &&
           problem.x.columns <= 32 * device::kMaxThreads;
  }

  // The widest pack that a tuned kernel may use; 0 if it needs what only the general kernel does.
  static int tuned_width(const problem::Quantize& problem, Family family) {
    const problem::Source& x = problem.x;
    const Scheme& scheme = problem.scheme;
    if (x.channel_scale || scheme.zero_point) return 0;
    if (family == Family::partials) return aligned_width(x.values, x.rows, x.columns, 8 * size_of(x.dtype));
    if (problem.amax_only || !problem.saturate) return 0;
    if (family == Family::given_amax && problem.amax.dtype != DType::fp32) return 0;
    if (scheme.scale_format == ScaleFormat::e4m3 && !scheme.two_level()) return 0;
    // The short division by code_max could round a subnormal quotient wrongly in these cases.
    const float code_max = formats::code_max(scheme);
    if (code_max != std::floor(code_max) || (scheme.two_level() && scheme.amax_limit)) return 0;
    const bool given = problem.is_static() || family == Family::given_amax;
    if (given && problem.blocks.kind != BlockKind::tensor) return 0;
    return input_of(problem) == Input::ragged ? 8 : common_width(problem);
  }

  static int common_width(const problem::Quantize& problem) {
    const problem::Source& x = problem.x;
    int width = aligned_width(problem.codes, x.rows, x.columns, formats::code_bits(problem.scheme.format));
    for (const problem::Matrix& values : {x.values, x.residual, x.y, problem::Matrix{x.weight.data}})
      width = std::min(width, aligned_width(values, x.rows, x.columns, 8 * size_of(x.dtype)));
    return width;
  }

  static Input input_of(const problem::Quantize& problem) {
    const problem::Source& x = problem.x;
    if (x.prologue == Prologue::none) return common_width(problem) < 8 ? Input::ragged : Input::aligned;
    if (x.prologue == Prologue::gate) return Input::gated;
    if (problem.is_static() || x.keeps_y || x.weight.dtype != x.dtype || x.weight_offset != 0)
      return Input::aligned;
    return x.adds_residual ? Input::norm_with_residual : Input::norm;
  }

  Step start(const problem::Quantize& problem, Family family, int width, int packs) const {
    return start(problem, family, width, packs, choices_);
  }

  Step start(const problem::Quantize& problem, Family family, int width, int packs,
             const Choices& choices) const {
    Instance wish{family, width, packs, problem.x.dtype};
    if (family != Family::partials) {
      wish.input = input_of(problem);
      wish.format = problem.scheme.format;
      wish.scale_format = problem.scheme.scale_format;
      if (problem.blocks.kind == BlockKind::group) wish.group = problem.scheme.block.columns;
      wish.flat = problem.x.rows == 1 && problem.x.num_rows == nullptr &&
                  !formats::is_tiled(problem.scale_grid.layout) &&
                  (problem.scheme.pow2 == Pow2::none || wish.scale_format != ScaleFormat::fp32);
    }
    const bool compiled = !wish.needs_fnuz() || facts_.native_fp8 == Format::e4m3fnuz;
    Step step{select(wish, compiled ? tuned_width(problem, family) : 0, choices), 0, quantize_args(problem)};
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

  void add_groups(const problem::Quantize& problem) {
    Step step = start(problem, Family::groups, pack_width(problem), 1);
    const bool grouped = problem.blocks.kind == BlockKind::group;
    const int64_t span = grouped ? problem.scheme.block.columns : problem.x.columns;
    const uint32_t lanes =
        std::bit_ceil(static_cast<uint32_t>(ceil_div(span, kInstances[step.instance].width)));
    step.args.lanes_log2 = std::countr_zero(lanes);
    step.threads = block_threads(256, facts_, choices_);
    spread(step, problem.x.rows, int64_t{problem.scale_grid.columns} * lanes);
    add_with_padding(step);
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

  // The block's size sets the order of the sum, so it follows from the row's length alone.
  void add_normalized(const problem::Quantize& problem) {
    const int64_t needed = ceil_div(problem.x.columns, 16);
    Step step = start(problem, Family::normalized, 8, 2,
                      {.general = choices_.general || needed > device::kMaxThreads});
    step.args.lanes_log2 =
        std::countr_zero(static_cast<uint32_t>(std::max(problem.scheme.block.columns, 8) / 8));
    step.threads = block_threads(needed, facts_, {});
    step.args.grid.blocks = problem.x.rows;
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
    step.threads = block_threads(256, facts_, choices_);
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
        std::max<int64_t>(ceil_div(packs_per_block, kInstances[step.instance].packs), 256), facts_, choices_);
    spread_over_elements(step, problem);
    const int64_t count = std::min(static_cast<int64_t>(step.args.grid.blocks), most);
    partial_count_ = static_cast<uint32_t>(formats::round_up(count, kernels::kPartialsPerLoad));
    step.args.grid.blocks = step.args.partial_count = partial_count_;
    plan_.add(step);
  }

  // A problem with one scale and no elements, for a kernel that only writes that scale.
  static problem::Quantize scale_alone() { return {.x = {.rows = 1}}; }

  // A global scale is a per-tensor fp32 scale, for codes that reach 448 times as far.
  void add_global_scale(const problem::Quantize& problem) {
    if (!problem.amax) {
      problem::Quantize values = problem;
      values.codes = {};
      add_partials(flattened(values));
    }
    problem::Quantize global = scale_alone();
    global.scheme.code_max = 448 * formats::code_max(problem.scheme);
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

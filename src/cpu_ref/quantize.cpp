#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <mutex>
#include <span>

#include "cpu_ref/loops.hpp"
#include "cpu_ref/prologue.hpp"
#include "cpu_ref/reference.hpp"
#include "cpu_ref/scales.hpp"
#include "narrowcast/formats/element.hpp"

namespace narrowcast::cpu_ref {
namespace {

using formats::BlockKind;
using formats::Cell;

struct Region {
  uint32_t row_begin;
  uint32_t row_end;
  uint32_t column_begin;
  uint32_t column_end;
};

void read_values(const Input& x, Cell first, std::span<float> values) {
  if (x.prologue != problem::Prologue::none) return x.compute(first, values);
  std::byte* start = x.at(first);
  with_constant<DType::fp32, DType::fp16, DType::bf16, DType::e4m3, DType::e4m3fnuz, DType::e5m2>(
      x.dtype, [&](auto dtype) {
        with_constant<true, false>(x.transposed, [&](auto transposed) {
          const int64_t step = transposed ? x.values.row_bytes : size_of(dtype);
          for (int64_t i = 0; i < std::ssize(values); ++i)
            values[i] = read_float({start + i * step, dtype}, 0);
        });
      });
  if (x.scale) {
    const float scale = read_float(x.scale, 0);
    const float global_scale = read_global_scale(x.global_scale);
    for (float& value : values) value = formats::dequantized(value, scale, global_scale, DType::fp32);
  }
  if (x.channel_scale) {
    for (size_t i = 0; i < values.size(); ++i) values[i] *= read_float(x.channel_scale, first.column + i);
  }
}

// Calls body(first cell, values) for each run of the region.
template <class Body>
void for_each_run(const Input& x, const Region& region, Body body) {
  std::array<float, kRun> buffer;
  for (uint32_t row = region.row_begin; row < region.row_end; ++row) {
    for (uint32_t column = region.column_begin; column < region.column_end; column += kRun) {
      const std::span values(buffer.data(), std::min(kRun, region.column_end - column));
      read_values(x, {row, column}, values);
      body(Cell{row, column}, values);
    }
  }
}

Range measure(const Input& x, const Region& region) {
  Range range;
  for_each_run(x, region, [&](Cell /*first*/, std::span<const float> values) {
    // Compared as integers: a compiler may not reorder, and so will not vectorise, a float maximum.
    int32_t below = 0;
    int32_t above = 0;
    for (const float value : values) {
      below = std::max(below, static_cast<int32_t>(formats::bits_of(value) ^ formats::kSignBit));
      above = std::max(above, static_cast<int32_t>(formats::bits_of(value)));
    }
    const float low = -formats::float_of(below);
    range.include({low, std::isnan(low) ? low : formats::float_of(above)});
  });
  return range;
}

using Codes = std::array<uint8_t, kRun + 1>;

// One code in each byte. This overwrites the values.
Codes encode(const problem::Quantize& problem, std::span<float> values, const BlockScale& scale) {
  const Scheme& scheme = problem.scheme;
  for (float& value : values) value /= scale.divisor;
  if (scheme.rounding == Rounding::toward_zero) {
    for (float& value : values) value = std::trunc(value);
  } else if (scheme.zero_point) {
    for (float& value : values) value = std::rint(value) + static_cast<float>(scale.zero_point);
  }
  Codes codes{};
  if (scale.nan_block) return codes;
  with_format(scheme.format, [&](auto format) {
    with_constant<true, false>(problem.saturate, [&](auto saturate) {
      for (size_t i = 0; i < values.size(); ++i) codes[i] = formats::encode(format, values[i], saturate);
    });
  });
  return codes;
}

uint32_t output_row(const problem::Scatter& scatter, uint32_t row) {
  if (!scatter) return row;
  return scatter.destination(row, [](const std::byte* slot, uint32_t bytes) {
    return bytes == 8 ? read<uint64_t>(slot) : read<uint32_t>(slot);
  });
}

void write_codes(const problem::Quantize& problem, const Input& x, const Region& region,
                 const BlockScale& scale) {
  if (problem.amax_only) return;
  const Format format = problem.scheme.format;
  for_each_run(x, region, [&](Cell first, std::span<float> values) {
    const uint32_t row = output_row(problem.scatter, first.row);
    if (row == problem::kNoRow) return;
    Codes codes = encode(problem, values, scale);
    const uint32_t bytes = formats::code_bytes(format, values.size());
    if (formats::is_packed(format)) {
      for (size_t i = 0; i < bytes; ++i) codes[i] = codes[2 * i] | codes[2 * i + 1] << 4;
    }
    std::byte* to =
        problem.scatter ? problem.scatter.codes.row_of(problem.codes, row) : problem.codes.row(row);
    std::memcpy(to + formats::code_bytes(format, first.column), codes.data(), bytes);
  });
}

// Of a region within one row.
BlockScale searched_scale(const problem::Quantize& problem, const Input& x, const Region& region,
                          float global_scale) {
  const uint32_t candidates = problem::candidate_count(problem.scheme.format);
  const Range range = measure(x, region);
  std::array<BlockScale, problem::kMostCandidates> scales;
  for (uint32_t i = 0; i < candidates; ++i) {
    const float factor = problem::candidate_factor(problem.scheme.format, i);
    scales[i] = dynamic_scale(problem.scheme, {range.low * factor, range.high * factor}, global_scale);
  }

  std::array<std::array<float, problem::kErrorSums>, problem::kMostCandidates> sums{};
  for_each_run(x, region, [&](Cell first, std::span<const float> values) {
    std::array<float, kRun> weights;
    const uint64_t index = problem.importance.index_of(first, x.columns);
    for (size_t j = 0; j < values.size(); ++j)
      weights[j] = problem::weight_or_nan(read_float(problem.importance.values, index + j));
    for (uint32_t i = 0; i < candidates; ++i) {
      // A scale that is rounded coarsely often repeats the one before, and so cannot win.
      if (i > 0 && scales[i] == scales[i - 1]) {
        sums[i][0] = INFINITY;
        continue;
      }
      std::array<float, kRun> errors;
      std::ranges::copy(values, errors.begin());
      const Codes codes = encode(problem, {errors.data(), values.size()}, scales[i]);
      with_format(problem.scheme.format, [&](auto format) {
        for (size_t j = 0; j < values.size(); ++j) {
          errors[j] = problem::weighted_error(values[j], formats::decode(format, codes[j]),
                                              scales[i].zero_point, scales[i].divisor, weights[j]);
        }
      });
      for (size_t j = 0; j < values.size(); ++j)
        sums[i][j / problem::kErrorRun % problem::kErrorSums] += errors[j];
    }
  });

  uint32_t best = 0;
  for (uint32_t i = 0; i < candidates; ++i) {
    for (uint32_t left = problem::kErrorSums / 2; left > 0; left /= 2) {
      for (size_t j = 0; j < left; ++j) sums[i][j] = sums[i][2 * j] + sums[i][2 * j + 1];
    }
    if (sums[i][0] < sums[best][0]) best = i;
  }
  return scales[best];
}

static_assert(kRun % (problem::kErrorRun * problem::kErrorSums) == 0, "each run starts at the first sum");

class Quantizer {
 public:
  Quantizer(const Context& context, const problem::Quantize& problem)
      : context_(context), problem_(problem), x_{problem.x}, rows_(x_.rows) {
    if (x_.num_rows != nullptr) rows_ = std::clamp<int64_t>(*x_.num_rows, 0, x_.rows);
    x_.prepare(context, rows_);
  }

  void run() {
    if (problem_.scheme.two_level()) choose_global_scale();
    if (problem_.out.scale && !problem_.scatter) write_padding(problem_.out.scale, problem_.scale_grid);

    if (problem_.blocks.kind == BlockKind::tensor) {
      const BlockScale scale = choose_scale({}, {}, [&] { return measure_tensor(); });
      for_each_row(context_, rows_, x_.columns,
                   [&](uint32_t row) { write_codes(problem_, x_, whole_row(row), scale); });
      return;
    }
    const int64_t elements = int64_t{x_.columns} * problem_.scheme.block.rows;
    const uint32_t rows = problem_.scatter ? rows_ : problem_.scale_grid.rows;
    for_each_row(context_, rows, elements, [&](uint32_t row) {
      if (output_row(problem_.scatter, row) == problem::kNoRow) return;
      for (uint32_t column = 0; column < problem_.scale_grid.columns; ++column) {
        const Region region = region_of({row, column});
        if (region.row_begin >= region.row_end) return;
        write_codes(problem_, x_, region,
                    choose_scale({row, column}, region, [&] { return measure(x_, region); }));
      }
    });
  }

 private:
  Region whole_row(uint32_t row) const { return {row, row + 1, 0, x_.columns}; }

  Region region_of(Cell scale) const {
    const Block block = problem_.scheme.block;
    Region region = whole_row(scale.row);
    if (block.rows > 1) {
      const auto [begin, end] = problem_.blocks.rows_of_tile(scale.row);
      region.row_begin = begin;
      region.row_end = end;
    }
    if (block.columns > 0) {
      region.column_begin = scale.column * block.columns;
      region.column_end = std::min(region.column_begin + block.columns, x_.columns);
    }
    region.row_end = std::min(region.row_end, rows_);
    return region;
  }

  Range measure_tensor() const {
    Range range;
    std::mutex mutex;
    const auto rows_per_task = static_cast<uint32_t>(formats::ceil_div(4096, std::max(x_.columns, 1U)));
    const auto tasks = static_cast<uint32_t>(formats::ceil_div(rows_, rows_per_task));
    for_each_row(context_, tasks, int64_t{rows_per_task} * x_.columns, [&](uint32_t task) {
      const uint32_t begin = task * rows_per_task;
      const Range part = measure(x_, {begin, std::min(begin + rows_per_task, rows_), 0, x_.columns});
      const std::scoped_lock lock(mutex);
      range.include(part);
    });
    return range;
  }

  Range given_range(uint32_t index) const {
    const float amax = read_float(problem_.amax, index);
    return {0, std::isfinite(amax) ? std::max(0.0F, amax) : std::abs(amax)};
  }

  void choose_global_scale() {
    if (problem_.given.global_scale) {
      global_scale_ = read_global_scale(problem_.given.global_scale);
    } else {
      global_scale_ = dynamic_global_scale(problem_.scheme, problem_.largest_block_scale(),
                                           problem_.amax ? given_range(0) : measure_tensor());
    }
    if (problem_.out.global_scale) write(problem_.out.global_scale.data, global_scale_);
  }

  // Also stores the scale.
  template <class Measure>
  BlockScale choose_scale(Cell cell, const Region& region, Measure measured) const {
    const bool whole = problem_.blocks.kind == BlockKind::tensor;
    const uint64_t offset =
        problem_.scale_grid.offset({whole ? 0 : output_row(problem_.scatter, cell.row), cell.column});
    const problem::Scales& given = problem_.given;
    BlockScale scale;
    if (problem_.scale_value) {
      scale = {formats::bits_of(*problem_.scale_value), *problem_.scale_value};
    } else if (given.scale) {
      scale = {read_bits(given.scale, offset), read_float(given.scale, offset) * global_scale_};
      if (given.zero_point) scale.zero_point = read<int32_t>(given.zero_point.at(offset));
    } else if (problem_.importance.values) {
      scale = searched_scale(problem_, x_, region, global_scale_);
    } else if (problem_.amax_only) {
      scale.bits = formats::from_float(DType::fp32, measured().amax());
    } else {
      scale = dynamic_scale(problem_.scheme, problem_.has_block_amax() ? given_range(cell.row) : measured(),
                            global_scale_);
    }
    if (problem_.out.scale) write_bits(problem_.out.scale, offset, scale.bits);
    if (problem_.out.zero_point) write(problem_.out.zero_point.at(offset), scale.zero_point);
    return scale;
  }

  const Context& context_;
  const problem::Quantize& problem_;
  Input x_;
  uint32_t rows_;
  float global_scale_ = 1;
};

}  // namespace

void run(const Context& context, const problem::Quantize& problem) {
  const IeeeMode mode;
  Quantizer(context, problem).run();
}

}  // namespace narrowcast::cpu_ref

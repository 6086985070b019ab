// The matmul that takes any operands on any target. Each step stages 128 bytes of every row in shared memory,
// multiplies them, and adds the result to fp32 sums, while the next step's loads are in flight.
#pragma once

#include <cstdint>

#include "narrowcast/device/device.hpp"
#include "narrowcast/device/matrix.hpp"
#include "narrowcast/kernels/matmul/epilogue/store.hpp"
#include "narrowcast/kernels/matmul/general/arguments.hpp"
#include "narrowcast/kernels/matmul/general/staging.hpp"
#include "narrowcast/kernels/matmul/schedule/grouped_walk.hpp"

namespace narrowcast::kernels::general {

template <MmaType Type, int Tokens, int Channels>
class TileProduct {
  // A slice of the threads covers the whole tile, and slices take the steps in turn.
  static constexpr uint32_t kSliceThreads = 2 * Channels;
  static constexpr uint32_t kSlices = kThreads / kSliceThreads;
  static constexpr uint32_t kRows = Tokens + Channels;  // staged: the tokens, then the channels
  static constexpr uint32_t kParts = 8;                 // vectors in a staged row
  static constexpr uint32_t kVectors = kRows * kParts / kSliceThreads;
  static constexpr uint32_t kRowsAtOnce = kSliceThreads / kParts;
  static constexpr uint32_t kElements = Type == MmaType::halves ? 8 : 16;
  static constexpr uint32_t kStep = kParts * kElements;
  static constexpr int kPasses = Tokens / 16;

  struct alignas(16) StepScale {
    ScaleAndOffset meaning;
    float code_sum;
  };

 public:
  struct Storage {
    // The staged rows, and at the end each slice's sums.
    device::Shared<Vector, kSlices * formats::larger<uint32_t>(kRows* kParts, Tokens* Channels / 4)> vectors;
    device::Shared<StepScale, kSlices * kRows> step_scales;
    device::Shared<uint32_t, Tokens> input_rows;
    EpilogueScales<Tokens, Channels> epilogue;
  };

  NC_DEVICE TileProduct(const problem::Linear& problem, const Tile& tile, Storage& storage)
      : problem_(problem),
        tile_(tile),
        storage_(storage),
        slice_(device::thread_index() / kSliceThreads),
        thread_(device::thread_index() % kSliceThreads) {}

  NC_DEVICE void run() {
    const uint32_t thread = device::thread_index();
    if (thread < Tokens) storage_.input_rows.store(thread, source_row(problem_, tile_, thread));
    device::barrier();
    storage_.epilogue.load(problem_, tile_, {.scales = !problem_.blockwise()}, thread, kThreads,
                           [&](uint32_t token) { return storage_.input_rows.load(token); });
    load(slice_ * kStep);
    for (uint32_t first = 0; first < problem_.k; first += kSlices * kStep) {
      const uint32_t k = first + slice_ * kStep;
      stage(k);
      device::barrier();
      load(k + kSlices * kStep);
      if (k < problem_.k) accumulate(formats::smaller(kStep, problem_.k - k));
      device::barrier();
    }
    write();
  }

 private:
  // Where a staged vector comes from.
  struct Place {
    const problem::Operand& operand;
    uint32_t matrix;
    formats::Cell cell;
    uint32_t count;  // of the elements that lie inside the operand
  };

  NC_DEVICE DType mma_dtype() const {
    if constexpr (Type == MmaType::int8) return DType::int8;
    if constexpr (Type == MmaType::fp8) {
      if (device::isa().amd_fnuz) return DType::e4m3fnuz;
      return problem_.a.format == Format::e5m2 ? DType::e5m2 : DType::e4m3;
    }
    if (problem_.multiplies_codes()) return DType::fp16;  // which holds every FP8 value
    return problem_.a.values == DType::fp16 ? DType::fp16 : DType::bf16;
  }

  NC_DEVICE bool has_offsets() const {
    return Type == MmaType::int8 && (problem_.a.offset || problem_.w[0].offset || problem_.w[1].offset);
  }

  // Whether each step's sums are scaled. Else codes are scaled as they are staged.
  NC_DEVICE bool scales_steps() const {
    return problem_.multiplies_codes() && (problem_.blockwise() || has_offsets());
  }

  NC_DEVICE uint32_t row_of(uint32_t vector) const { return vector * kRowsAtOnce + thread_ / kParts; }

  // The vectors are swizzled, so that neither vendor's lanes meet in a bank.
  NC_DEVICE uint32_t index_of(uint32_t row, uint32_t part) const {
    return (slice_ * kRows + row) * kParts + (part ^ (row % 2 * 4 + row / 2 % 4));
  }

  NC_DEVICE Place place_of(uint32_t vector, uint32_t k) const {
    const uint32_t column = k + thread_ % kParts * kElements;
    const uint32_t count = column < problem_.k ? formats::smaller(kElements, problem_.k - column) : 0;
    if (vector < Tokens / kRowsAtOnce) {
      const uint32_t token = row_of(vector);
      return {problem_.a,
              tile_.input_matrix,
              {storage_.input_rows.load(token), column},
              token < tile_.rows ? count : 0};
    }
    const WeightRow place = WeightRow::of<Channels>(problem_.gated, tile_, row_of(vector) - Tokens);
    return {
        problem_.w[place.projection], tile_.weight, {place.row, column}, place.row < problem_.n ? count : 0};
  }

  NC_DEVICE void load(uint32_t k) {
    NC_UNROLL
    for (uint32_t vector = 0; vector < kVectors; ++vector) {
      const Place place = place_of(vector, k);
      loaded_[vector] = load_vector<kElements>(place.operand, place.matrix, place.cell, place.count);
    }
  }

  NC_DEVICE void stage(uint32_t k) {
    NC_UNROLL
    for (uint32_t vector = 0; vector < kVectors; ++vector)
      storage_.vectors.store(index_of(row_of(vector), thread_ % kParts), loaded_[vector]);
    if (Type != MmaType::halves && !scales_steps()) return;
    // The codes come back from shared memory, so that this long body need not be unrolled.
    NC_NO_UNROLL
    for (uint32_t vector = 0; vector < kVectors; ++vector) {
      const Place place = place_of(vector, k);
      if (!place.operand.quantized()) continue;
      const uint32_t index = index_of(row_of(vector), thread_ % kParts);
      const Vector codes = storage_.vectors.load(index);
      const bool leads = thread_ % kParts == 0 && scales_steps();
      ScaleAndOffset meaning{1, 0};
      if (place.count > 0 && (leads || !problem_.multiplies_codes()))
        meaning = load_scale_and_offset(place.operand, place.matrix, place.cell, problem_.blockwise());
      const float code_sum = has_offsets() ? sum_of_codes(codes) : 0;
      if (leads) storage_.step_scales.store(slice_ * kRows + row_of(vector), {meaning, code_sum});
      if constexpr (Type == MmaType::halves) {
        if (problem_.multiplies_codes()) meaning = {1, 0};
        storage_.vectors.store(index,
                               widen_vector(codes, place.operand.format, meaning, place.count, mma_dtype()));
      }
    }
  }

  // Where a run of this lane's sums lies in the tile.
  NC_DEVICE formats::Cell cell_of(int pass, int run) const {
    const formats::Cell start = device::WaveAccumulator::start_of(run);
    return {16 * pass + start.row, first_channel() + start.column};
  }

  NC_DEVICE uint32_t first_channel() const {
    return thread_ / device::isa().wave_size * device::wave_columns();
  }

  NC_DEVICE void accumulate(uint32_t elements) {
    NC_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      device::WaveAccumulator sums;
      NC_UNROLL
      for (uint32_t first = 0; first < kParts; first += 4) {
        const auto rows_from = [&](uint32_t top) {
          return [this, top, first](uint32_t row, uint32_t part) {
            return storage_.vectors.load(index_of(top + row, first + part));
          };
        };
        device::multiply(mma_dtype(), rows_from(16 * pass), rows_from(Tokens + first_channel()), sums);
      }
      NC_UNROLL
      for (int run = 0; run < 2; ++run)
        totals_[pass][run] += promoted(sums.run[run], cell_of(pass, run), static_cast<float>(elements));
    }
  }

  NC_DEVICE Float4 promoted(const device::Words<4>& sums, formats::Cell cell, float elements) const {
    Float4 totals{};
    NC_UNROLL
    for (int i = 0; i < 4; ++i) {
      totals.value[i] = Type == MmaType::int8 ? static_cast<float>(static_cast<int32_t>(sums.word[i]))
                                              : formats::float_of(sums.word[i]);
    }
    if (!scales_steps()) return totals;
    const StepScale a = storage_.step_scales.load(slice_ * kRows + cell.row);
    NC_UNROLL
    for (int i = 0; i < 4; ++i) {
      const StepScale w = storage_.step_scales.load(slice_ * kRows + Tokens + cell.column + i);
      float sum = totals.value[i];
      if constexpr (Type == MmaType::int8) {
        sum = fmaf(w.meaning.offset, a.code_sum, sum);
        sum = fmaf(a.meaning.offset, fmaf(w.meaning.offset, elements, w.code_sum), sum);
      }
      totals.value[i] = sum * a.meaning.scale * w.meaning.scale;
    }
    return totals;
  }

  NC_DEVICE void write() {
    const auto index = [](uint32_t slice, uint32_t token, uint32_t channel) {
      return ((slice * Tokens + token) * Channels + channel) / 4;
    };
    NC_UNROLL
    for (int run = 0; run < 2 * kPasses; ++run) {
      const formats::Cell cell = cell_of(run / 2, run % 2);
      Vector vector{};
      NC_UNROLL
      for (int i = 0; i < 4; ++i) vector.word[i] = formats::bits_of(totals_[run / 2][run % 2].value[i]);
      storage_.vectors.store(index(slice_, cell.row, cell.column), vector);
    }
    device::barrier();
    const auto read = [&](const OutputFragment& fragment, uint32_t channel, Float4(&sums)[1]) {
      sums[0] = {};
      NC_UNROLL
      for (uint32_t slice = 0; slice < kSlices; ++slice) {
        const Vector vector = storage_.vectors.load(index(slice, fragment.token(0), channel));
        NC_UNROLL
        for (int i = 0; i < 4; ++i) sums[0].value[i] += formats::float_of(vector.word[i]);
      }
    };
    write_tile<false, 1>(problem_, tile_, storage_.epilogue, device::thread_index(), kThreads, read);
  }

  const problem::Linear& problem_;
  Tile tile_;
  Storage& storage_;
  uint32_t slice_;
  uint32_t thread_;  // in the slice
  Vector loaded_[kVectors]{};
  Float4 totals_[kPasses][2]{};
};

template <MmaType Type, int Tokens, int Channels>
NC_KERNEL_OF(kThreads, 1)
void general_linear(NC_IN_PLACE const Args args) {
  using Work = TileProduct<Type, Tokens, Channels>;
  NC_SHARED typename Work::Storage storage;
  const uint32_t index = static_cast<uint32_t>(args.grid.first_block) + device::block_index();
  const bool grouped = args.problem.grouped;
  device::wait_for_inputs(grouped ? device::Next::after_wait
                                  : device::Next::at_once);  // see Segments::settled
  const Tile tile =
      grouped ? GroupedWalk(args.problem, args.grouped).at(index).tile : args.schedule.at(index);
  if (tile.rows > 0) Work(args.problem, tile, storage).run();
}

}  // namespace narrowcast::kernels::general

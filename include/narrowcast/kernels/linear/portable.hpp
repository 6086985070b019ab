// The matmul that takes any operands on any target. Each step stages 128 bytes of every row in shared memory,
// multiplies them, and adds the result to fp32 sums, while the next step's loads are in flight.
#pragma once

#include <cstdint>

#include "narrowcast/device/device.hpp"
#include "narrowcast/device/matrix.hpp"
#include "narrowcast/kernels/linear/arguments.hpp"
#include "narrowcast/kernels/linear/epilogue.hpp"
#include "narrowcast/kernels/linear/staging.hpp"

namespace narrowcast::kernels {

template <Staged S, int Tokens, int Channels>
class PortableTile {
  // A slice of the threads covers the whole tile, and slices take the steps in turn.
  static constexpr uint32_t kSliceThreads = 2 * Channels;
  static constexpr uint32_t kSlices = kPortableThreads / kSliceThreads;
  static constexpr uint32_t kRows = Tokens + Channels;  // staged: the tokens, then the channels
  static constexpr uint32_t kParts = 8;                 // pieces in a staged row
  static constexpr uint32_t kPieces = kRows * kParts / kSliceThreads;
  static constexpr uint32_t kRowsAtOnce = kSliceThreads / kParts;
  static constexpr uint32_t kElements = S == Staged::halves ? 8 : 16;
  static constexpr uint32_t kStep = kParts * kElements;
  static constexpr int kPasses = Tokens / 16;

  struct alignas(16) StepTerms {
    Affine affine;
    float code_sum;
  };

 public:
  struct Storage {
    // The staged rows, and at the end each slice's sums.
    device::Shared<Piece, kSlices * formats::larger<uint32_t>(kRows* kParts, Tokens* Channels / 4)> pieces;
    device::Shared<StepTerms, kSlices * kRows> step_terms;
    Terms<Tokens, Channels> terms;
  };

  NC_DEVICE PortableTile(const formats::LinearProblem& problem, const Tile& tile, Storage& storage)
      : problem_(problem),
        tile_(tile),
        storage_(storage),
        slice_(device::thread_index() / kSliceThreads),
        thread_(device::thread_index() % kSliceThreads) {}

  NC_DEVICE void run() {
    storage_.terms.load(problem_, tile_, {.scales = !problem_.blockwise()}, device::thread_index(),
                        kPortableThreads);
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
  struct Place {
    const formats::Operand& operand;
    formats::Cell cell;
    uint32_t count;
  };

  NC_DEVICE DType staged_dtype() const {
    if constexpr (S == Staged::int8) return DType::int8;
    if constexpr (S == Staged::fp8) {
      if (device::isa().amd_fnuz) return DType::e4m3fnuz;
      return problem_.a.format == Format::e5m2 ? DType::e5m2 : DType::e4m3;
    }
    return problem_.a.values == DType::bf16 ? DType::bf16 : DType::fp16;  // fp16 holds every FP8 value
  }

  NC_DEVICE bool shifted() const {
    return S == Staged::int8 && (problem_.a.shift || problem_.w[0].shift || problem_.w[1].shift);
  }

  // A weight-only product has applied its scales by then.
  NC_DEVICE bool scales_steps() const {
    return problem_.a.quantized() && (problem_.blockwise() || shifted());
  }

  NC_DEVICE uint32_t row_of(uint32_t piece) const { return piece * kRowsAtOnce + thread_ / kParts; }

  // Spread so that neither vendor's lanes meet in a bank.
  NC_DEVICE uint32_t index_of(uint32_t row, uint32_t part) const {
    return (slice_ * kRows + row) * kParts + (part ^ (row % 2 * 4 + row / 2 % 4));
  }

  NC_DEVICE Place place_of(uint32_t piece, uint32_t k) const {
    const uint32_t column = k + thread_ % kParts * kElements;
    const uint32_t count = column < problem_.k ? formats::smaller(kElements, problem_.k - column) : 0;
    if (piece < Tokens / kRowsAtOnce) {
      const uint32_t row = tile_.token + row_of(piece);
      return {problem_.a, {row, column}, row < problem_.m ? count : 0};
    }
    const WeightRow place = WeightRow::of<Channels>(problem_, tile_, row_of(piece) - Tokens);
    return {problem_.w[place.weight], {place.row, column}, place.row < problem_.n ? count : 0};
  }

  NC_DEVICE void load(uint32_t k) {
    NC_UNROLL
    for (uint32_t piece = 0; piece < kPieces; ++piece) {
      const Place place = place_of(piece, k);
      loaded_[piece] = load_piece<kElements>(place.operand, tile_.batch, place.cell, place.count);
    }
  }

  NC_DEVICE void stage(uint32_t k) {
    NC_UNROLL
    for (uint32_t piece = 0; piece < kPieces; ++piece)
      storage_.pieces.store(index_of(row_of(piece), thread_ % kParts), loaded_[piece]);
    if (S != Staged::halves && !scales_steps()) return;
    // Through shared memory, so that this long body need not be unrolled.
    NC_NO_UNROLL
    for (uint32_t piece = 0; piece < kPieces; ++piece) {
      const Place place = place_of(piece, k);
      if (!place.operand.quantized()) continue;
      const uint32_t index = index_of(row_of(piece), thread_ % kParts);
      const Piece codes = storage_.pieces.load(index);
      const bool leads = thread_ % kParts == 0 && scales_steps();
      Affine affine{1, 0};
      if (place.count > 0 && (leads || !problem_.a.quantized()))
        affine = load_affine(place.operand, tile_.batch, place.cell, problem_.blockwise());
      const float code_sum = shifted() ? sum_of_codes(codes) : 0;
      if (leads) storage_.step_terms.store(slice_ * kRows + row_of(piece), {affine, code_sum});
      if constexpr (S == Staged::halves) {
        if (problem_.a.quantized()) affine = {1, 0};
        storage_.pieces.store(index,
                              widen_piece(codes, place.operand.format, affine, place.count, staged_dtype()));
      }
    }
  }

  // Where a run of this lane's sums lies in the tile.
  NC_DEVICE formats::Cell cell_of(int pass, int run) const {
    const formats::Cell start = device::WaveSums::start_of(run);
    return {16 * pass + start.row, first_channel() + start.column};
  }

  NC_DEVICE uint32_t first_channel() const {
    return thread_ / device::isa().wave_size * device::wave_columns();
  }

  NC_DEVICE void accumulate(uint32_t elements) {
    NC_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      device::WaveSums sums;
      NC_UNROLL
      for (uint32_t first = 0; first < kParts; first += 4) {
        const auto rows_from = [&](uint32_t top) {
          return [this, top, first](uint32_t row, uint32_t part) {
            return storage_.pieces.load(index_of(top + row, first + part));
          };
        };
        device::multiply(staged_dtype(), rows_from(16 * pass), rows_from(Tokens + first_channel()), sums);
      }
      NC_UNROLL
      for (int run = 0; run < 2; ++run)
        totals_[pass][run] += promoted(sums.run[run], cell_of(pass, run), static_cast<float>(elements));
    }
  }

  NC_DEVICE Quad promoted(const device::Words<4>& sums, formats::Cell cell, float elements) const {
    Quad quad{};
    NC_UNROLL
    for (int i = 0; i < 4; ++i) {
      quad.value[i] = S == Staged::int8 ? static_cast<float>(static_cast<int32_t>(sums.word[i]))
                                        : formats::float_of(sums.word[i]);
    }
    if (!scales_steps()) return quad;
    const StepTerms a = storage_.step_terms.load(slice_ * kRows + cell.row);
    NC_UNROLL
    for (int i = 0; i < 4; ++i) {
      const StepTerms w = storage_.step_terms.load(slice_ * kRows + Tokens + cell.column + i);
      float sum = quad.value[i];
      if constexpr (S == Staged::int8) {
        sum = fmaf(w.affine.shift, a.code_sum, sum);
        sum = fmaf(a.affine.shift, fmaf(w.affine.shift, elements, w.code_sum), sum);
      }
      quad.value[i] = sum * a.affine.scale * w.affine.scale;
    }
    return quad;
  }

  NC_DEVICE void write() {
    const auto index = [](uint32_t slice, uint32_t token, uint32_t channel) {
      return ((slice * Tokens + token) * Channels + channel) / 4;
    };
    NC_UNROLL
    for (int run = 0; run < 2 * kPasses; ++run) {
      const formats::Cell cell = cell_of(run / 2, run % 2);
      Piece piece{};
      NC_UNROLL
      for (int i = 0; i < 4; ++i) piece.word[i] = formats::bits_of(totals_[run / 2][run % 2].value[i]);
      storage_.pieces.store(index(slice_, cell.row, cell.column), piece);
    }
    device::barrier();
    const auto read = [&](const Strip& strip, uint32_t channel, Quad(&sums)[1]) {
      sums[0] = {};
      NC_UNROLL
      for (uint32_t slice = 0; slice < kSlices; ++slice) {
        const Piece piece = storage_.pieces.load(index(slice, strip.token(0), channel));
        NC_UNROLL
        for (int i = 0; i < 4; ++i) sums[0].value[i] += formats::float_of(piece.word[i]);
      }
    };
    write_tile<false, 1>(problem_, tile_, storage_.terms, device::thread_index(), kPortableThreads, read);
  }

  const formats::LinearProblem& problem_;
  Tile tile_;
  Storage& storage_;
  uint32_t slice_;
  uint32_t thread_;  // in the slice
  Piece loaded_[kPieces]{};
  Quad totals_[kPasses][2]{};
};

template <Staged S, int Tokens, int Channels>
NC_KERNEL_OF(kPortableThreads, 1)
void portable_linear(NC_IN_PLACE const PortableArgs args) {
  using Work = PortableTile<S, Tokens, Channels>;
  NC_SHARED typename Work::Storage storage;
  const Tile tile = args.order.at(static_cast<uint32_t>(args.grid.first_block) + device::block_index());
  device::wait_for_inputs();
  Work(args.problem, tile, storage).run();
}

}  // namespace narrowcast::kernels

// Moves a weight into the prepacked layout, or out of it, or copies its codes to aligned rows.
#pragma once

#include <cstdint>
#include <type_traits>

#include "narrowcast/device/device.hpp"
#include "narrowcast/device/memory.hpp"
#include "narrowcast/kernels/matmul/weights/arguments.hpp"
#include "narrowcast/kernels/matmul/weights/plain_vectors.hpp"
#include "narrowcast/problem/folding.hpp"

namespace narrowcast::kernels {

struct PanelRow {
  uint32_t batch;
  uint32_t row;

  static NC_DEVICE PanelRow first_of(const problem::Prepack& problem, uint32_t panel) {
    const uint32_t panels = (problem.n + formats::kPanelRows - 1) / formats::kPanelRows;
    return {panel / panels, panel % panels * formats::kPanelRows};
  }
};

// A block's codes, which pass through shared memory as plain rows, so that both sides move whole vectors.
class CodeMover {
  static constexpr uint32_t kRowVectors = kPrepackRowBytes / 16;
  static constexpr int kEach = formats::kPanelRows * kRowVectors / kPrepackThreads;

 public:
  NC_DEVICE CodeMover(const problem::Prepack& problem, uint32_t panel, uint32_t run)
      : problem_(problem), panel_(panel), first_(PanelRow::first_of(problem, panel)), run_(run) {}

  NC_DEVICE void run() const {
    if (problem_.unpack) {
      move_panel<true>();
    } else {
      load_rows(problem_.plain);
    }
    device::barrier();
    if (!problem_.unpack && problem_.packed.prepacked()) return move_panel<false>();
    store_rows(problem_.unpack ? problem_.plain : problem_.packed);
  }

 private:
  struct Vector {
    std::byte* shared;
    formats::Cell cell;
    uint32_t bytes;  // that lie inside the weight
  };

  // Neighbouring threads take neighbouring bytes of memory.
  NC_DEVICE Vector vector_of(const problem::Operand& rows, int i) const {
    const uint32_t index = i * kPrepackThreads + device::thread_index();
    const uint32_t row = rows.transposed() ? index % formats::kPanelRows : index / kRowVectors;
    const uint32_t part = rows.transposed() ? index / formats::kPanelRows : index % kRowVectors;
    const uint32_t byte = run_ * kPrepackRowBytes + 16 * part;
    const uint32_t end = formats::code_bytes(rows.format, problem_.k);
    return {device::shared_memory() + row * kPrepackPitch + 16 * part,
            {first_.row + row, formats::is_packed(rows.format) ? 2 * byte : byte},
            first_.row + row < problem_.n && byte < end ? formats::smaller(end - byte, 16U) : 0};
  }

  // A thread takes eight rows of four columns, and turns them in its registers.
  NC_DEVICE void load_aligned_columns(const problem::Operand& rows) const {
    static_assert(kPrepackThreads * 8 * 4 == formats::kPanelRows * kPrepackRowBytes);
    const uint32_t row = device::thread_index() % 8 * 8;
    const uint32_t byte = device::thread_index() / 8 * 4;
    device::Words<2> columns[4]{};
    NC_UNROLL
    for (uint32_t i = 0; i < 4; ++i) {
      const uint32_t column = run_ * kPrepackRowBytes + byte + i;
      if (column < problem_.k)
        columns[i] = device::load<device::Words<2>>(rows.at(first_.batch, {first_.row + row, column}));
    }
    NC_UNROLL
    for (uint32_t j = 0; j < 8; ++j) {
      uint32_t word = 0;
      NC_UNROLL
      for (uint32_t i = 0; i < 4; ++i) word |= (columns[i].word[j / 4] >> j % 4 * 8 & 0xFF) << 8 * i;
      device::store_shared(device::shared_memory() + (row + j) * kPrepackPitch + byte, word);
    }
  }

  NC_DEVICE void load_rows(const problem::Operand& rows) const {
    if (rows.transposed() && first_.row + formats::kPanelRows <= problem_.n && rows.column_bytes % 8 == 0 &&
        device::is_aligned(rows.at(first_.batch, {first_.row, 0}), 8))
      return load_aligned_columns(rows);
    device::Words<4> loaded[kEach];
    NC_UNROLL
    for (int i = 0; i < kEach; ++i) {
      const Vector vector = vector_of(rows, i);
      loaded[i] = load_plain_vector(rows, first_.batch, vector.cell, vector.bytes);
    }
    NC_UNROLL
    for (int i = 0; i < kEach; ++i) device::store_shared(vector_of(rows, i).shared, loaded[i]);
  }

  NC_DEVICE void store_rows(const problem::Operand& rows) const {
    NC_UNROLL
    for (int i = 0; i < kEach; ++i) {
      const Vector vector = vector_of(rows, i);
      if (vector.bytes == 0) continue;
      store_plain_vector(rows, first_.batch, vector.cell, vector.bytes,
                         device::load_shared<device::Words<4>>(vector.shared));
    }
  }

  template <bool Unpack>
  NC_DEVICE void move_panel() const {
    if (formats::is_packed(problem_.plain.format)) return move_slabs<Unpack, Format::int4>();
    if (problem_.plain.format == Format::int8) return move_slabs<Unpack, Format::int8>();
    move_slabs<Unpack, Format::e4m3>();
  }

  // A slab is 32 bytes of each row: a vector for each of the MMA's 128 threads. `Order` is a format whose
  // codes lie as the weight's do.
  template <bool Unpack, Format Order>
  NC_DEVICE void move_slabs() const {
    constexpr formats::UnitOrder kOrder{Order};
    using Pair = std::conditional_t<formats::is_packed(Order), uint8_t, uint16_t>;
    const uint32_t slabs = problem_.packed.panels.units * sizeof(Pair);
    const uint32_t thread = device::thread_index() % 128;
    NC_UNROLL
    for (int i = 0; i < kEach; ++i) {
      const uint32_t own = (i * kPrepackThreads + device::thread_index()) / 128;
      const uint32_t slab = run_ * (kPrepackRowBytes / 32) + own;
      if (slab >= slabs) continue;
      std::byte* packed = problem_.packed.data.data + 16 * ((uint64_t{panel_} * slabs + slab) * 128 + thread);
      std::byte* first =
          device::shared_memory() + thread / 4 * 2 * kPrepackPitch + 32 * own + thread % 4 * sizeof(Pair);
      auto words = Unpack ? device::load<device::Words<4>>(packed) : device::Words<4>{};
      NC_UNROLL
      for (uint32_t at = 0; at < 4 * kOrder.pairs(); ++at) {
        const auto [word, pair] = kOrder.place_in_thread(at % 2, at / 2);
        std::byte* codes = first + at % 2 * kPrepackPitch + at / 2 * 4 * sizeof(Pair);
        if constexpr (Unpack) {
          device::store_shared(codes, static_cast<Pair>(kOrder.gather(pair, words.word[word])));
        } else {
          words.word[word] |= kOrder.spread(pair, device::load_shared<Pair>(codes));
        }
      }
      if (!Unpack) device::store(packed, words);
    }
  }

  const problem::Prepack& problem_;
  uint32_t panel_;
  PanelRow first_;
  uint32_t run_;
};

NC_DEVICE void move_scale(const problem::Prepack& problem, uint64_t index) {
  const problem::Operand& plain = problem.plain;
  const problem::Operand& packed = problem.packed;
  const auto panel = static_cast<uint32_t>(index / formats::kPanelRows / packed.panels.groups);
  const auto group =
      static_cast<uint32_t>(index / formats::kPanelRows - uint64_t{panel} * packed.panels.groups);
  const PanelRow first = PanelRow::first_of(problem, panel);
  const formats::Cell cell{first.row + static_cast<uint32_t>(index % formats::kPanelRows),
                           group << plain.log2_block_columns};
  const auto move = [&](const problem::Array& of_plain, uint64_t at, const problem::Array& of_packed,
                        uint64_t place) {
    if (!of_plain) return;
    const bool inside = cell.row < problem.n && cell.column < problem.k;
    if (!problem.unpack)
      return device::store_element(of_packed, place, inside ? device::load_element(of_plain, at) : 0);
    if (inside && problem.gives_back(first.batch, cell.row))
      device::store_element(of_plain, at, device::load_element(of_packed, place));
  };
  move(plain.scale, plain.scale_index(first.batch, cell), packed.scale, index);
  move(plain.offset, plain.scale_index(first.batch, cell), packed.offset, index);
  if (!plain.global_scale || cell.row != 0 || group != 0 || !problem.moves_global_scale(first.batch)) return;
  const problem::Array from = (problem.unpack ? packed : plain).global_scale_of(first.batch);
  device::store((problem.unpack ? plain : packed).global_scale_of(first.batch).data,
                device::load<uint32_t>(from.data));
}

NC_DEVICE void find_row_exponent(const problem::Prepack& problem, uint64_t index) {
  const PanelRow first = PanelRow::first_of(problem, static_cast<uint32_t>(index / formats::kPanelRows));
  const uint32_t row = first.row + static_cast<uint32_t>(index % formats::kPanelRows);
  const auto load = [](const std::byte* address) { return device::load<uint8_t>(address); };
  device::store(problem.packed.row_exponents + index,
                row < problem.n ? problem::row_exponent(problem, first.batch, row, load) : uint8_t{0});
}

template <uint32_t Threads>
NC_KERNEL_OF(Threads, 1)
void prepack_weight(NC_IN_PLACE const PrepackArgs args) {
  const problem::Prepack& problem = args.problem;
  const uint64_t block = args.grid.first_block + device::block_index();
  device::wait_for_inputs();
  if (block >= args.first_for_codes) {
    const uint64_t index = block - args.first_for_codes;
    CodeMover(problem, static_cast<uint32_t>(index / args.runs), static_cast<uint32_t>(index % args.runs))
        .run();
  } else if (block >= args.first_for_scales) {
    const uint64_t index = (block - args.first_for_scales) * Threads + device::thread_index();
    if (index < problem.scales) move_scale(problem, index);
  } else if (const uint64_t row = block * Threads + device::thread_index(); row < problem.row_exponents) {
    find_row_exponent(problem, row);
  }
}

}  // namespace narrowcast::kernels

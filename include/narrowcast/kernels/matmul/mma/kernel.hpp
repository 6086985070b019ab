// The matmul for every GPU with matrix instructions. A block fills a ring of stages, multiplies them, and
// passes its sums through shared memory to the epilogue. Blocks that split K leave theirs to a second kernel.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "narrowcast/kernels/matmul/epilogue/store.hpp"
#include "narrowcast/kernels/matmul/mma/eight_bit_loop.hpp"
#include "narrowcast/kernels/matmul/mma/weight_only_loop.hpp"

namespace narrowcast::kernels::mma {

template <class C>
class TileProduct {
  using Atom = C::Atom;
  static constexpr bool kWeightOnly = C::kLoop == Loop::weight_only;
  using MainLoop = std::conditional_t<kWeightOnly, WeightOnlyLoop<C>, EightBitLoop<C>>;
  using Scales = EpilogueScales<C::kTokens, C::kChannels, !kWeightOnly>;
  static constexpr uint32_t kPassTokens = C::kLayout.pass_tokens;
  static constexpr uint32_t kRowBytes = C::kLayout.sum_row_bytes;
  static constexpr uint32_t kRowsAtOnce = 4 * C::kThreads / C::kChannels;
  static constexpr int kBatch = kPassTokens >= 4 * kRowsAtOnce ? 2 : 1;

 public:
  static NC_DEVICE void run(const Args& args, uint32_t block) {
    const bool grouped = args.problem.grouped;
    const uint32_t split = grouped ? 0 : block / args.schedule.count;
    Tile tile = grouped ? Tile{} : args.schedule.at(block - split * args.schedule.count);
    if (grouped) {
      device::wait_for_inputs(device::Next::after_wait);  // see Segments::settled
      tile = GroupedWalk(args.problem, args.grouped).at(block).tile;
    }
    if (tile.rows > 0) run(args, tile, split);
  }

 private:
  static NC_DEVICE void run(const Args& args, const Tile& tile, uint32_t split) {
    NC_SHARED Scales scales;
    const problem::Linear& problem = args.problem;
    const uint32_t first_column = split * args.split_columns;
    const Work work{problem, tile, first_column,
                    formats::smaller(first_column + args.split_columns, problem.k)};
    MainLoop loop(work);
    // A dense product works out its addresses while the kernel before it ends.
    if (!problem.grouped) device::wait_for_inputs();
    fill_ring<C>(loop, work);
    if (args.partial.splits == 1) {
      scales.load(problem, tile, {.scales = !problem.blockwise()}, device::thread_index(), C::kThreads,
                  [&](uint32_t token) { return source_row(problem, tile, token); });
    }
    typename C::Accumulator sums{};
    loop.run(sums);
    C::Copy::template wait<0>();

    NC_NO_UNROLL
    for (uint32_t first = 0; first < (kPassTokens == C::kTokens ? 1 : tile.rows); first += kPassTokens) {
      device::barrier();
      share(sums);
      device::barrier();
      Tile pass = tile;
      pass.rows = formats::smaller(tile.rows, first + kPassTokens);
      if (args.partial.splits > 1) {
        leave_partial_sums(args, pass, first, split);
        continue;
      }
      const auto read = [](const OutputFragment& fragment, uint32_t channel, Float4(&four)[kBatch]) {
        NC_UNROLL
        for (int i = 0; i < kBatch; ++i) four[i] = sum_of_slices(fragment.token(i), channel);
      };
      write_tile<false, kBatch>(problem, pass, scales, device::thread_index(), C::kThreads, read, first);
    }
  }

  static NC_DEVICE std::byte* sum_at(uint32_t slice, uint32_t token, uint32_t channel) {
    return device::shared_memory() + (slice * kPassTokens + token) * kRowBytes + 4 * channel;
  }

  // The sums of one pass's tokens go to shared memory. The rest move up, which frees registers for the
  // epilogue.
  static NC_DEVICE void share(C::Accumulator& sums) {
    constexpr int kPassDown = C::kDown * kPassTokens / C::kTokens;
    NC_UNROLL
    for (int i = 0; i < kPassDown; ++i) {
      NC_UNROLL
      for (int at = 0; at < C::kAcross * Atom::kSums; ++at) {
        const int j = at / Atom::kSums;
        const int own = at % Atom::kSums;
        const auto bits = [&](int odd) {
          return formats::bits_of(MainLoop::value_of(sums[i][j].channel[odd].word[own]));
        };
        device::store_shared(
            sum_at(C::slice(), C::token(i) + Atom::token(own), C::channel(j) + 2 * Atom::line()),
            device::Words<2>{{bits(0), bits(1)}});
      }
    }
    NC_UNROLL
    for (int at = 0; at < C::kDown * C::kAcross; ++at) {
      const int from = at / C::kAcross + kPassDown;
      sums[at / C::kAcross][at % C::kAcross] =
          from < C::kDown ? sums[from][at % C::kAcross] : device::Sums<Atom::kSums>{};
    }
  }

  static NC_DEVICE Float4 sum_of_slices(uint32_t token, uint32_t channel) {
    auto sum = device::load_shared<Float4>(sum_at(0, token % kPassTokens, channel));
    NC_UNROLL
    for (uint32_t slice = 1; slice < C::kSlices; ++slice)
      sum += device::load_shared<Float4>(sum_at(slice, token % kPassTokens, channel));
    return sum;
  }

  static NC_DEVICE void leave_partial_sums(const Args& args, const Tile& tile, uint32_t first_token,
                                           uint32_t split) {
    const uint32_t channel = 4 * device::thread_index() % C::kChannels;
    const WeightRow place = WeightRow::of<C::kChannels>(args.problem.gated, tile, channel);
    if (place.row >= args.problem.n) return;
    for (uint32_t token = first_token + 4 * device::thread_index() / C::kChannels; token < tile.rows;
         token += kRowsAtOnce)
      device::store(args.partial.at(args.problem, split, place, tile, token), sum_of_slices(token, channel));
  }
};

// One kernel, on each matrix unit. Where a unit's policy has no such shape, it does nothing.
template <Loop L, DType T, Decoding D, size_t Slot>
struct Variant {
  static constexpr Shape kShape = shape_of(device::kMatrixUnits[0], {L, T, D}, Slot);
  static constexpr uint32_t kThreads = (kShape.tokens == 0 ? 1 : kShape.waves()) *
                                       (device::kMatrixUnits[0] == device::MatrixUnit::mfma ? 64 : 32);
  static constexpr uint32_t kResident = kShape.resident;

  template <size_t Index = 0>
  static NC_DEVICE void run(const Args& args, uint32_t block) {
    constexpr device::MatrixUnit kUnit = device::kMatrixUnits[Index];
    if constexpr (Index + 1 < std::extent_v<decltype(device::kMatrixUnits)>) {
      if (device::isa().matrix_unit != kUnit) return run<Index + 1>(args, block);
    }
    if constexpr (shape_of(kUnit, {L, T, D}, Slot).tokens != 0)
      TileProduct<Config<kUnit, L, T, D, Slot>>::run(args, block);
  }
};

template <class V>
NC_KERNEL_OF(V::kThreads, V::kResident)
void mma_linear(NC_IN_PLACE const Args args) {
  V::run(args, static_cast<uint32_t>(args.grid.first_block) + device::block_index());
}

}  // namespace narrowcast::kernels::mma

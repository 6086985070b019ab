// Small kernels with one fault each, beside their mended twins: the simulator must tell them apart.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstring>
#include <numeric>
#include <vector>

#include "narrowcast/device/device.hpp"
#include "narrowcast/device/reduce.hpp"
#include "support/buffer.hpp"

namespace narrowcast {
namespace {

using ::testing::Each;
using ::testing::HasSubstr;

struct Args {
  uint32_t* words;
  uint32_t count;
  bool faulty;
};

struct Outcome {
  std::string fault;
  std::vector<uint32_t> words;
};

constexpr uint32_t kThreads = 128;

// Runs one block over the words 0, 1, 2, ...
template <void (*Kernel)(Args)>
Outcome run(uint32_t wave_size, bool faulty, uint32_t count = kThreads) {
  std::vector<uint32_t> words(count);
  std::iota(words.begin(), words.end(), 0);
  const support::Buffer buffer(Device::gpu(0),
                               {reinterpret_cast<const uint8_t*>(words.data()), size_t{4} * count});
  const Args args{reinterpret_cast<uint32_t*>(buffer.data()), count, faulty};
  const auto entry = [](const void* raw) { Kernel(*static_cast<const Args*>(raw)); };
  const std::string fault =
      simulator::run({.wave_size = wave_size}, entry, &args, 1, kThreads, 16 * kThreads);
  std::memcpy(words.data(), buffer.read().data(), buffer.size());
  return {fault, words};
}

uint32_t* own_word(const Args& args) {
  device::wait_for_inputs();
  return args.words + device::thread_index();
}

class Simulator : public ::testing::TestWithParam<uint32_t> {
 protected:
  template <void (*Kernel)(Args)>
  void expect_fault(const char* complaint, uint32_t count = kThreads) {
    EXPECT_EQ(run<Kernel>(GetParam(), false, count).fault, "");
    EXPECT_THAT(run<Kernel>(GetParam(), true, count).fault, HasSubstr(complaint));
  }
};

INSTANTIATE_TEST_SUITE_P(Wave, Simulator, ::testing::Values(32U, 64U), ::testing::PrintToStringParamName());

void broadcast_first(Args args) {
  NC_SHARED device::Shared<uint32_t, 1> first;
  uint32_t* word = own_word(args);
  if (device::thread_index() == 0) first.store(0, device::load<uint32_t>(word));
  if (!args.faulty) device::barrier();
  device::store(word, first.load(0));
}

// The writer happens to run first here, so the values come out right all the same.
TEST_P(Simulator, FindsAMissingBarrier) { expect_fault<broadcast_first>("read after write"); }

void reuse_shared(Args args) {
  NC_SHARED device::WaveMaxima maxima;
  uint32_t* word = own_word(args);
  const uint32_t first = device::block_max(device::load<uint32_t>(word), maxima);
  if (!args.faulty) device::barrier();
  device::store(word, device::block_max(first + 1, maxima));
}

TEST_P(Simulator, FindsAWriteThatOvertakesAReader) {
  expect_fault<reuse_shared>("race");
  EXPECT_THAT(run<reuse_shared>(GetParam(), false).words, Each(kThreads));
}

void read_unwritten(Args args) {
  NC_SHARED device::Shared<uint32_t, 2> pair;
  uint32_t* word = own_word(args);
  if (device::thread_index() == 0) pair.store(args.faulty ? 0 : 1, 5);
  device::barrier();
  device::store(word, pair.load(1));
}

TEST_P(Simulator, PoisonsSharedMemoryForEachBlock) {
  expect_fault<read_unwritten>("uninitialised");
  EXPECT_THAT(run<read_unwritten>(GetParam(), true).words, Each(UINT32_MAX));
}

void wave_maximum(Args args) {
  uint32_t* word = own_word(args);
  auto value = device::load<uint32_t>(word);
  const uint32_t lanes = args.faulty ? 32 : device::isa().wave_size;
  for (uint32_t mask = 1; mask < lanes; mask *= 2) value = std::max(value, device::shuffle_xor(value, mask));
  device::store(word, value);
}

TEST_P(Simulator, ShowsA32LaneAssumptionInWideWaves) {
  EXPECT_EQ(run<wave_maximum>(GetParam(), false).words[0], GetParam() - 1);
  EXPECT_EQ(run<wave_maximum>(GetParam(), true).words[0], 31U);
}

void read_tail(Args args) {
  const uint32_t* word = own_word(args);
  if (device::thread_index() < args.count + (args.faulty ? 1 : 0)) device::load<uint32_t>(word);
}

TEST_P(Simulator, FindsAnOutOfBoundsTail) { expect_fault<read_tail>("out-of-bounds", 100); }

void read_vector(Args args) {
  device::wait_for_inputs();
  device::load<device::Words<4>>(args.words + (args.faulty ? 2 : 4));
}

TEST_P(Simulator, FindsAMisalignedVector) { expect_fault<read_vector>("misaligned"); }

void leave_before_barrier(Args args) {
  device::wait_for_inputs();
  if (args.faulty && device::thread_index() >= 64) return;
  device::barrier();
}

void two_barriers(Args args) {
  device::wait_for_inputs();
  const bool first = args.faulty && device::thread_index() < 64;
  if (first) device::barrier();
  if (!first) device::barrier();
}

TEST_P(Simulator, FindsDivergentBarriers) {
  expect_fault<leave_before_barrier>("divergent barrier");
  expect_fault<two_barriers>("divergent barrier");
}

void leave_before_shuffle(Args args) {
  device::wait_for_inputs();
  if (args.faulty && device::thread_index() == 5) return;
  device::shuffle_xor(0, 1);
}

TEST_P(Simulator, FindsADivergentShuffle) { expect_fault<leave_before_shuffle>("divergent wave operation"); }

void read_early(Args args) {
  if (args.faulty) device::load<uint32_t>(args.words);
  device::wait_for_inputs();
}

TEST_P(Simulator, FindsALoadBeforeTheWait) { expect_fault<read_early>("before wait_for_inputs"); }

// The second commit leaves the copy in the group before the latest.
void read_copy(Args args) {
  device::wait_for_inputs();
  std::byte* own = device::shared_memory() + 16 * device::thread_index();
  device::ptx::cp_async(own, args.words + 4, true);
  device::ptx::cp_async_commit_group();
  if (!args.faulty) device::ptx::cp_async_commit_group();
  device::ptx::cp_async_wait_group<1>();
  if (device::load_shared<uint32_t>(own + 4) != 5) simulator::fault("the copy brought the wrong word");
}

TEST_P(Simulator, FindsAReadBeforeItsCopysWait) { expect_fault<read_copy>("before its copy's wait"); }

void read_anothers_copy(Args args) {
  device::wait_for_inputs();
  if (device::thread_index() == 0) device::ptx::cp_async(device::shared_memory(), args.words, true);
  device::ptx::cp_async_commit_group();
  device::barrier();
  device::ptx::cp_async_wait_group<0>();
  if (!args.faulty) device::barrier();
  device::load_shared<uint32_t>(device::shared_memory());
}

TEST_P(Simulator, FindsACopyThatNoBarrierFollows) { expect_fault<read_anothers_copy>("read after write"); }

void count_threads(Args args) {
  device::wait_for_inputs();
  device::atomic_add(args.words, 1);
}

TEST_P(Simulator, AddsAtomically) { EXPECT_EQ(run<count_threads>(GetParam(), false).words[0], kThreads); }

void convert_on_gfx942(const void* out) {
  device::wait_for_inputs();
  const uint32_t low = device::amdgcn::cvt_pk_fp8_f32<0>(1, -1e-9F, 0);
  device::store(*static_cast<void* const*>(out), device::amdgcn::cvt_pk_fp8_f32<1>(240, 300, low));
}

TEST(SimulatedInstructions, AreFnuzAndUnsaturatedOnGfx942AndAbsentOnGfx90a) {
  const support::Buffer buffer(Device::gpu(0), 4);
  const void* out = buffer.data();
  const auto* args = static_cast<const void*>(&out);
  EXPECT_EQ(simulator::run({.wave_size = 64, .amd_fnuz = true}, convert_on_gfx942, args, 1, 64), "");
  EXPECT_EQ(buffer.read(), (support::Bytes{0x40, 0x00, 0x7F, 0x80}));
  EXPECT_THAT(simulator::run({.wave_size = 64}, convert_on_gfx942, args, 1, 64), HasSubstr("lacks"));
}

}  // namespace
}  // namespace narrowcast

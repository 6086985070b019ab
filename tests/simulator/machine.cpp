#include "tests/simulator/machine.hpp"

#include <algorithm>
#include <array>
#include <boost/context/fiber.hpp>
#include <boost/context/protected_fixedsize_stack.hpp>
#include <map>
#include <memory>
#include <mutex>
#include <utility>

#include "tests/simulator/shared_memory.hpp"

namespace narrowcast::simulator {

Position position;

namespace {

namespace context = boost::context;

enum class State : uint8_t { ready, in_exchange, at_barrier, done };

struct Thread {
  context::fiber fiber;
  State state = State::done;
  std::source_location site;
  bool waited = false;
};

bool stopped_together(const Thread& a, const Thread& b) {
  return a.state == b.state &&
         (a.state == State::done || (a.site.line() == b.site.line() && a.site.column() == b.site.column()));
}

class Machine {
 public:
  // Never destroyed, since destroying a suspended fiber unwinds it.
  static Machine& get() {
    static auto* const machine = new Machine;
    return *machine;
  }

  std::string run(Entry entry, const void* args, uint32_t blocks, uint32_t threads, uint32_t shared_bytes) {
    entry_ = entry;
    args_ = args;
    fault_.clear();
    position.block_size = threads;
    for (position.block = 0; position.block < blocks && fault_.empty(); ++position.block) {
      reset_shared_memory(shared_bytes, threads);
      run_block(std::span(threads_).first(threads));
    }
    return fault_;
  }

  void fault(const std::string& what) {
    if (!fault_.empty()) return;
    fault_ = what + " (block " + std::to_string(position.block) + ", thread " +
             std::to_string(position.thread) + ")";
  }

  Thread& current() { return threads_[position.thread]; }
  std::span<const Registers> exchanged() const {
    return std::span(registers_[1 - giving_]).first(position.isa.wave_size);
  }
  Registers& given() { return registers_[giving_][position.thread % position.isa.wave_size]; }

  void stop(State state, std::source_location site) {
    current().state = state;
    current().site = site;
    scheduler_ = std::move(scheduler_).resume();
  }

  bool is_mapped(const std::byte* address, size_t size) const {
    const auto after = memory.upper_bound(address);
    return after != memory.begin() && address + size <= std::prev(after)->second;
  }

  std::map<const std::byte*, const std::byte*> memory;  // from each range's start to its end
  std::mutex mutex;

 private:
  Machine() {
    for (Thread& thread : threads_) {
      thread.fiber =
          context::fiber(std::allocator_arg, context::protected_fixedsize_stack(size_t{256} * 1024),
                         [this](context::fiber&& scheduler) -> context::fiber {
                           scheduler_ = std::move(scheduler);
                           while (true) {
                             entry_(args_);
                             stop(State::done, {});
                           }
                         });
    }
  }

  void run_block(std::span<Thread> block) {
    ++position.block_serial;
    for (Thread& thread : block) {
      thread.state = State::ready;
      thread.waited = false;
    }
    const uint32_t wave_size = position.isa.wave_size;
    for (position.barriers = 0;; ++position.barriers) {
      for (size_t first = 0; first < block.size(); first += wave_size)
        run_wave(block.subspan(first, wave_size));
      if (!release(block, State::at_barrier, "divergent barrier")) break;
    }
    // Else the kernel could end before its predecessor, and the kernel after it would start too soon.
    if (std::ranges::none_of(block, &Thread::waited)) fault("a block ended without wait_for_inputs");
  }

  void run_wave(std::span<Thread> wave) {
    do {
      for (Thread& thread : wave) {
        if (thread.state != State::ready) continue;
        position.thread = static_cast<uint32_t>(&thread - threads_.data());
        thread.fiber = std::move(thread.fiber).resume();
      }
      giving_ = 1 - giving_;
    } while (release(wave, State::in_exchange, "divergent wave operation"));
  }

  // Lets the threads in `state` go on, and says whether there were any. All should have been.
  bool release(std::span<Thread> threads, State state, const char* complaint) {
    const auto first = std::ranges::find(threads, state, &Thread::state);
    if (first == threads.end()) return false;
    if (!std::ranges::all_of(threads,
                             [&](const Thread& thread) { return stopped_together(thread, *first); })) {
      fault(std::string(complaint) + " at " + first->site.file_name() + ":" +
            std::to_string(first->site.line()));
    }
    for (Thread& thread : threads) {
      if (thread.state == state) thread.state = State::ready;
    }
    return true;
  }

  std::array<Thread, device::kMaxThreads> threads_;
  // Lanes give their registers to one set while later lanes still read the other.
  std::array<std::array<Registers, 64>, 2> registers_{};
  size_t giving_ = 0;
  context::fiber scheduler_;
  Entry entry_ = nullptr;
  const void* args_ = nullptr;
  std::string fault_;
};

}  // namespace

std::string run(const device::Isa& isa, Entry entry, const void* args, uint32_t blocks, uint32_t threads,
                uint32_t shared_bytes) {
  if (blocks == 0 || threads == 0 || threads > device::kMaxThreads || threads % isa.wave_size != 0 ||
      uint64_t{blocks} * threads > UINT32_MAX) {
    return "cannot launch " + std::to_string(blocks) + " blocks of " + std::to_string(threads) + " threads";
  }
  const std::scoped_lock lock(Machine::get().mutex);
  position.isa = isa;
  return Machine::get().run(entry, args, blocks, threads, shared_bytes);
}

void fault(const std::string& what) { Machine::get().fault(what); }
void barrier(std::source_location site) { Machine::get().stop(State::at_barrier, site); }
void wait_for_inputs() { Machine::get().current().waited = true; }

std::span<const Registers> exchange(const Registers& value, std::source_location site) {
  Machine& machine = Machine::get();
  machine.given() = value;
  machine.stop(State::in_exchange, site);
  return machine.exchanged();
}

bool check_access(const void* address, size_t size, size_t alignment) {
  Machine& machine = Machine::get();
  const char* complaint = nullptr;
  if (!machine.current().waited) complaint = "global access before wait_for_inputs";
  if (reinterpret_cast<uintptr_t>(address) % alignment != 0) complaint = "misaligned access";
  if (!machine.is_mapped(static_cast<const std::byte*>(address), size)) complaint = "out-of-bounds access";
  if (complaint != nullptr) fault(std::string(complaint) + " of " + std::to_string(size) + " bytes");
  return complaint == nullptr;
}

void map_memory(const std::byte* begin, size_t size) {
  const std::scoped_lock lock(Machine::get().mutex);
  Machine::get().memory[begin] = begin + size;
}

void unmap_memory(const std::byte* begin) {
  const std::scoped_lock lock(Machine::get().mutex);
  Machine::get().memory.erase(begin);
}

}  // namespace narrowcast::simulator

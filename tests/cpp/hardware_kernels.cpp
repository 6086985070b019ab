#include "tests/cpp/hardware_kernels.hpp"

#include "narrowcast/device/device.hpp"
#include "narrowcast/kernels/quantize/scale.hpp"

namespace narrowcast::test {
namespace {

NC_KERNEL void late_copy(const LateCopy args) {
  device::wait_for_inputs();
  // A chain that cannot be shortened, and whose end is never zero.
  uint32_t state = args.size | 1;
  for (int i = 0; i < 50000; ++i) state = state * state * 5 + 2;
  for (uint32_t i = device::thread_index(); state != 0 && i < args.size; i += device::block_size()) {
    device::store(args.to + i, device::load<uint8_t>(args.from + i));
  }
}

NC_KERNEL void division_check(const DivisionCheck args) {
  device::wait_for_inputs();
  const uint32_t significand = device::block_index() * device::block_size() + device::thread_index();
  const float divisor = formats::float_of(args.divisor_exponent_bits | significand);
  const float reciprocal = device::reciprocal(divisor);
  uint32_t wrong = reciprocal == device::divide(1, divisor) ? 0 : 1;
  for (uint32_t i = 0; i < 2048; ++i) {
    const uint32_t bits = i < 1024 ? i << 13 : ((significand + i) * 2654435761U * i) >> 9;
    const float x = formats::float_of(args.dividend_exponent_bits | bits);
    if (kernels::divide_by_reciprocal(x, divisor, reciprocal) != device::divide(x, divisor)) ++wrong;
  }
  if (wrong != 0) device::atomic_add(args.mismatches, wrong);
}

}  // namespace

const void* late_copy_kernel() { return device::kernel_handle<LateCopy, late_copy>(); }
const void* division_check_kernel() { return device::kernel_handle<DivisionCheck, division_check>(); }

}  // namespace narrowcast::test

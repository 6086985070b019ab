// For a build without a GPU compiler, which finds no device to launch on.
#include "matmul/mma/family.hpp"

namespace narrowcast::matmul::mma {

const void* kernel(size_t /*instance*/) { return nullptr; }
const void* reduce_kernel() { return nullptr; }

}  // namespace narrowcast::matmul::mma

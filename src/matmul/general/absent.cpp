// For a build without a GPU compiler, which finds no device to launch on.
#include "matmul/general/family.hpp"

namespace narrowcast::matmul::general {

const void* kernel(size_t /*instance*/) { return nullptr; }

}  // namespace narrowcast::matmul::general

// The one list of matmul families.
#include <array>

#include "matmul/family.hpp"
#include "matmul/general/family.hpp"
#include "matmul/mma/family.hpp"
#include "matmul/sm90/family.hpp"

namespace narrowcast::matmul {

std::span<const Family* const> families() {
  static constexpr std::array kAll{&sm90::kFamily, &mma::kFamily, &general::kFamily};
  return kAll;
}

}  // namespace narrowcast::matmul

// How a matrix product is run, and a table of the ways that measured fastest.
#pragma once

#include <compare>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>

namespace narrowcast {

struct LinearPlan {
  enum class Kernel : uint8_t {
    portable,  // the general family: any GPU and any operands
    wide,      // sm90's persistent kernel, for many tokens; a cluster of two shares its activations
    narrow,    // sm90's split-K kernel, for few tokens; a cluster splits K
    mma,       // the mma family, for any GPU with matrix instructions; `cluster` blocks split K
  };

  Kernel kernel = Kernel::portable;
  int tokens = 0;    // rows of a in a tile
  int channels = 0;  // rows of w in a tile
  int cluster = 1;

  constexpr bool operator==(const LinearPlan&) const = default;
};

// As in "narrow:32x64:4". Tuning tables store these names.
std::string name(const LinearPlan& plan);
std::optional<LinearPlan> parse_plan(std::string_view text);

// All of a product that bears on its best plan, except M.
struct TuningKey {
  std::string device{};
  std::string types{};
  int64_t n = 0;
  int64_t k = 0;

  auto operator<=>(const TuningKey&) const = default;
};

// Any number of threads may read it while none writes.
class TuningTable {
 public:
  // For M from `first_m` to `last_m`. Where ranges overlap, the one that ends first counts.
  void set(const TuningKey& key, int64_t first_m, int64_t last_m, const LinearPlan& plan);
  std::optional<LinearPlan> find(const TuningKey& key, int64_t m) const;
  bool empty() const { return ranges_.empty(); }

 private:
  struct Range {
    int64_t first_m = 0;
    LinearPlan plan;
  };

  std::map<TuningKey, std::map<int64_t, Range>> ranges_;  // by their last M
};

}  // namespace narrowcast

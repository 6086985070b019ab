// Which matmul kernel runs: pure functions of a problem, a device's facts and the families that are allowed.
#pragma once

#include <bitset>
#include <string>
#include <string_view>
#include <vector>

#include "matmul/family.hpp"

namespace narrowcast::matmul {

// A bit for each entry of `families()`, and the last for the vendor's library, which only Python calls.
using FamilySet = std::bitset<32>;
inline constexpr size_t kLibraryBit = 31;

// Reads a value of NARROWCAST_DISABLE: names, with commas or spaces between them.
Status parse_disabled(std::string_view text, FamilySet& disabled);

FamilySet usable_families(const DeviceFacts& facts, FamilySet disabled);

const Family& best_of(FamilySet usable);

// For a product that only the general kernel takes: the reason and the remedy. Empty if it is too small to
// matter, or the user has switched the other families off.
std::string why_general(const problem::Linear& problem, const DeviceFacts& facts, FamilySet usable);

// Every plan of those families that can run the problem: family by family, and in each from the lowest
// estimate on. The last one needs no workspace.
std::vector<Candidate> candidates(const problem::Linear& problem, const DeviceFacts& facts, FamilySet usable);

// Remembers the candidates of the latest products, since listing them costs as much as a launch.
class RecentCandidates {
 public:
  // As `candidates`. The result lasts until the next call, and `facts` must outlive this object.
  const std::vector<Candidate>& of(const problem::Linear& problem, const DeviceFacts& facts,
                                   FamilySet usable);

 private:
  struct Entry {
    problem::Linear problem;  // with no more of its addresses than their alignment
    const DeviceFacts* facts = nullptr;
    FamilySet usable;
    std::vector<Candidate> all;
  };

  std::vector<Entry> entries_ = std::vector<Entry>(32);
  size_t oldest_ = 0;
};

bool wants_prepacked(const Scheme& scheme, bool has_offset, FamilySet usable);

TuningKey tuning_key(const problem::Linear& problem, const DeviceFacts& facts);

}  // namespace narrowcast::matmul

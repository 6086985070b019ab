// Checks an operation's tensors one by one, and reduces each to what a back end takes.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "narrowcast/problem/operands.hpp"
#include "narrowcast/problem/scatter.hpp"
#include "narrowcast/quantized.hpp"
#include "narrowcast/status.hpp"
#include "narrowcast/tensor.hpp"

namespace narrowcast::api {

enum class Access : uint8_t { read, write };

// What messages call the parts of a quantized tensor.
struct PartNames {
  std::string_view data;
  std::string_view scale;
  std::string_view zero_point;
  std::string_view global_scale;
  std::string_view offset;
};

inline constexpr PartNames kInputNames{"q.data", "q.scale", "q.zero_point", "q.global_scale", "q.offset"};
inline constexpr PartNames kOutputNames{"out.data", "out.scale", "out.zero_point", "out.global_scale",
                                        "out.offset"};
inline constexpr PartNames kActivationNames{"a", "a.scale", "a.zero_point", "a.global_scale", "a.offset"};
inline constexpr PartNames kWeightNames{"w", "w.scale", "w.zero_point", "w.global_scale", "w.offset"};
inline constexpr PartNames kGateNames{"w_gate", "w_gate.scale", "w_gate.zero_point", "w_gate.global_scale",
                                      "w_gate.offset"};
inline constexpr PartNames kUpNames{"w_up", "w_up.scale", "w_up.zero_point", "w_up.global_scale",
                                    "w_up.offset"};

// Keeps the first failure. After one, the results mean nothing, and `finish` reports it.
class Arguments {
 public:
  // Rows at any stride. The `floats` functions take fp32, fp16 and bf16 alike.
  problem::Matrix rows(std::string_view name, const TensorView& view, const TensorLayout& expected,
                       Access access);
  problem::Matrix float_rows(std::string_view name, const TensorView& view, const Dims& shape, Access access);

  // The first matrix of an input that `has_matrices_apart`.
  problem::Matrix matrices(std::string_view name, const TensorView& view, const TensorLayout& expected);

  // An output that has rows or `paged_rows`.
  problem::Matrix pages(std::string_view name, const TensorView& view, const TensorLayout& expected,
                        problem::Pages& result);

  // Contiguous integers, of a size that a view cannot describe.
  void integers(std::string_view name, const void* data, int64_t count, int bytes_each);

  // Exactly the expected strides. The view must be absent where `expected` is.
  problem::Array array(std::string_view name, const TensorView& view, const TensorLayout& expected,
                       Access access);
  problem::Array float_array(std::string_view name, const TensorView& view, TensorLayout expected,
                             Access access);

  problem::Scales scales(const PartNames& names, const QuantizedView& q, const QuantizedLayout& layout,
                         Access access);
  problem::Array offset(const PartNames& names, const QuantizedView& q, const QuantizedLayout& layout,
                        Access access);

  void workspace(std::span<std::byte> workspace, size_t needed);
  void fail(Status status);

  // Also refuses an output that shares a byte with any other argument.
  Status finish();

 private:
  // `count` runs of `width` bytes, `pitch` apart.
  struct Footprint {
    std::string_view name;
    uintptr_t begin = 0;
    uint64_t width = 0;
    uint64_t pitch = 0;
    uint64_t count = 1;
    Access access = Access::read;

    // Whether `other` begins no lower, and may share a byte with this.
    bool reaches(const Footprint& other) const;
  };

  bool check_type(std::string_view name, const TensorView& view, DType expected);
  bool check_type_and_shape(std::string_view name, const TensorView& view, const TensorLayout& expected);
  DType float_type(std::string_view name, const TensorView& view);
  void add(const Footprint& footprint, int alignment);

  Status status_;
  std::array<Footprint, 21> footprints_;
  size_t count_ = 0;
};

}  // namespace narrowcast::api

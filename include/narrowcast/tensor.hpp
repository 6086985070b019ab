// Views of the caller's memory.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <string_view>

namespace narrowcast {

enum class DType : uint8_t { none, fp32, fp16, bf16, e4m3, e4m3fnuz, e5m2, e8m0, int8, uint8, int32 };

std::string_view name(DType dtype);

// Kernels call this too, and a call would need a stack.
[[gnu::always_inline]] constexpr int size_of(DType dtype) {
  switch (dtype) {
    case DType::none: return 0;
    case DType::fp32:
    case DType::int32: return 4;
    case DType::fp16:
    case DType::bf16: return 2;
    case DType::e4m3:
    case DType::e4m3fnuz:
    case DType::e5m2:
    case DType::e8m0:
    case DType::int8:
    case DType::uint8: break;
  }
  return 1;
}

inline constexpr int kMaxRank = 8;

// Sizes or strides. More than kMaxRank values make a Dims that is not valid(), and that operations refuse.
class Dims {
 public:
  constexpr Dims() = default;
  constexpr Dims(std::initializer_list<int64_t> values) : Dims(std::span(values.begin(), values.size())) {}
  constexpr explicit Dims(std::span<const int64_t> values) : valid_(values.size() <= kMaxRank) {
    if (!valid_) return;
    for (const int64_t value : values) values_[rank_++] = value;
  }

  constexpr bool valid() const { return valid_; }
  constexpr int rank() const { return rank_; }
  constexpr int64_t& operator[](int index) { return values_[index]; }
  constexpr int64_t operator[](int index) const { return values_[index]; }
  constexpr int64_t& back() { return values_[rank_ - 1]; }
  constexpr int64_t back() const { return values_[rank_ - 1]; }
  constexpr const int64_t* begin() const { return values_.data(); }
  constexpr const int64_t* end() const { return values_.data() + rank_; }
  constexpr bool operator==(const Dims&) const = default;

 private:
  std::array<int64_t, kMaxRank> values_{};
  int rank_ = 0;
  bool valid_ = true;
};

Dims contiguous_strides(const Dims& shape);

// Strides count elements. A view is absent when its dtype is `none`, since an empty tensor may have no data.
// Operations never write through the views of their inputs.
struct TensorView {
  void* data = nullptr;
  DType dtype = DType::none;
  Dims shape{};
  Dims strides{};

  static TensorView contiguous(const void* data, DType dtype, const Dims& shape) {
    return {const_cast<void*>(data), dtype, shape, contiguous_strides(shape)};
  }

  constexpr bool present() const { return dtype != DType::none; }

  // Whether the last dimension is dense and one stride steps through all the others, as operations need.
  bool has_rows() const;
};

// A tensor that is still to be allocated.
struct TensorLayout {
  DType dtype = DType::none;
  Dims shape{};
  Dims strides{};

  size_t bytes() const;
  TensorView view(void* data) const { return {data, dtype, shape, strides}; }
};

}  // namespace narrowcast

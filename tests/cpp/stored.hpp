// Tensors in a device's poisoned and guarded memory.
#pragma once

#include <cstring>
#include <stdexcept>

#include "tests/cpp/harness.hpp"

namespace narrowcast::test {

// A tensor of rows in a buffer that ends with the last row.
class Rows {
 public:
  Rows(Device device, DType dtype, const Dims& shape, Placement placement, const Bytes* dense = nullptr)
      : rows_(shape.back() == 0 ? 0 : element_count(shape) / shape.back()),
        width_(shape.back() * size_of(dtype)),
        pitch_((shape.back() + placement.gap) * size_of(dtype)) {
    Bytes spread(rows_ == 0 ? 0 : (rows_ - 1) * pitch_ + width_, kPoison);
    for (size_t row = 0; dense != nullptr && row < rows_; ++row) {
      std::memcpy(&spread.at(row * pitch_), &dense->at(row * width_), width_);
    }
    buffer_ = Buffer(device, spread, placement.offset * size_of(dtype));
    Dims padded = shape;
    padded.back() += placement.gap;
    view_ = {buffer_.data(), dtype, shape, contiguous_strides(padded)};
  }

  const TensorView& view() const { return view_; }

  // Throws if a gap was written.
  Bytes read() const {
    const Bytes spread = buffer_.read();
    Bytes dense;
    for (size_t i = 0; i < spread.size(); ++i) {
      if (i % pitch_ < width_) {
        dense.push_back(spread[i]);
      } else if (spread[i] != kPoison) {
        throw std::runtime_error("a gap between rows was overwritten");
      }
    }
    return dense;
  }

 private:
  size_t rows_;
  size_t width_;
  size_t pitch_;
  Buffer buffer_;
  TensorView view_;
};

// A quantized tensor on a device: poisoned, or a copy of `contents`.
class Stored {
 public:
  Stored(Device device, const Result& contents, Placement placement, bool poisoned)
      : layout_(quantized_layout(contents.shape, contents.scheme)),
        offset_dtype_(contents.offset.dtype),
        data_(device, layout_.data.dtype, layout_.data.shape, placement,
              poisoned ? nullptr : &contents.data) {
    // A weight may have a per-tensor or global scale for each of its matrices.
    const Dims matrices{contents.shape[0]};
    if (!poisoned && contents.scale.size() > layout_.scale.bytes()) {
      for (TensorLayout* part : {&layout_.scale, &layout_.zero_point}) *part = {part->dtype, matrices, {1}};
    }
    if (!poisoned && contents.global_scale.size() > sizeof(float)) layout_.global_scale.shape = matrices;
    const auto make = [&](const Bytes& bytes, const TensorLayout& layout) {
      return poisoned ? Buffer(device, layout.bytes()) : Buffer(device, bytes);
    };
    scale_ = make(contents.scale, layout_.scale);
    zero_point_ = make(contents.zero_point, layout_.zero_point);
    global_scale_ = make(contents.global_scale, layout_.global_scale);
    offset_ = make(contents.offset.bytes, offset_layout());
  }

  const QuantizedLayout& layout() const { return layout_; }

  QuantizedView view() const {
    QuantizedView view = layout_.view({nullptr, scale_.data(), zero_point_.data(), global_scale_.data()});
    view.data = data_.view();
    view.offset = offset_layout().view(offset_.data());
    return view;
  }

  Result read() const {
    return {layout_.scheme,
            layout_.shape,
            data_.read(),
            scale_.read(),
            zero_point_.read(),
            global_scale_.read(),
            {offset_dtype_, offset_.read()}};
  }

 private:
  TensorLayout offset_layout() const { return {offset_dtype_, layout_.scale.shape, layout_.scale.strides}; }

  QuantizedLayout layout_;
  DType offset_dtype_;
  Rows data_;
  Buffer scale_;
  Buffer zero_point_;
  Buffer global_scale_;
  Buffer offset_;
};

}  // namespace narrowcast::test

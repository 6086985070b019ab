// Between torch's tensors and the library's views, through LibTorch's stable ABI alone.
#pragma once

#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "narrowcast/narrowcast.hpp"

namespace narrowcast::python {

using torch::stable::Tensor;
using MaybeTensor = std::optional<Tensor>;

// One operator call, on the device of its first tensor and that device's current stream.
class Call {
 public:
  explicit Call(const Tensor& first);

  // Each refuses a tensor on another device. `name` is for messages.
  TensorView view(std::string_view name, const Tensor& tensor) const;
  TensorView view(std::string_view name, const MaybeTensor& tensor) const;

  // A view with rows: of the tensor itself, or of a copy where its strides allow none.
  TensorView rows(std::string_view name, const Tensor& tensor);

  // The same for an output; `finish` copies it back.
  TensorView output_rows(std::string_view name, const Tensor& tensor);

  // These two need no copy of what `quantize` takes as it is: a GPU's transposed matrix, and an output's
  // pages.
  TensorView rows_or_columns(std::string_view name, const Tensor& tensor);
  TensorView output_pages(std::string_view name, const Tensor& tensor);

  // A view with these strides, of a copy if need be. Any other mismatch is the library's to report.
  TensorView laid_out(std::string_view name, const MaybeTensor& tensor, const TensorLayout& layout);

  // One of [N] is made dense, and one of [E, N] gets rows.
  TensorView bias(std::string_view name, const MaybeTensor& tensor);

  // Of a contiguous copy, if need be.
  ExpertIds ids(const Tensor& tensor);
  RowSlots slots(std::string_view name, const Tensor& tensor);

  // Adds a new tensor to `outputs`, unless the layout is absent.
  TensorView allocate(const TensorLayout& layout, std::vector<Tensor>& outputs) const;
  Tensor allocate(const TensorLayout& layout) const;

  // These live as long as the call.
  std::vector<Tensor>& temporaries() { return temporaries_; }

  // A tensor that does not own the view's memory. Absent if the view is.
  MaybeTensor borrow(const TensorView& view) const;

  Device device() const;
  Context context(size_t workspace_bytes = 0);

  // Throws if the operation failed.
  void finish(const Status& status);

 private:
  void check_device(std::string_view name, const Tensor& tensor) const;
  const Tensor& copy_of(const Tensor& tensor, const TensorLayout& layout);

  int32_t device_type_ = 0;
  int32_t device_index_ = 0;
  std::optional<torch::stable::accelerator::DeviceGuard> guard_;
  std::vector<Tensor> temporaries_;
  std::vector<std::pair<Tensor, Tensor>> copies_back_;  // to, from
};

}  // namespace narrowcast::python

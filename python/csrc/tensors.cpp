#include "python/csrc/tensors.hpp"

#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <array>
#include <string>

#include "api/geometry.hpp"
#include "python/csrc/errors.hpp"

// Weak, or a torch without GPU support could not load this module. ROCm's torch has it under the same name.
extern "C" __attribute__((weak, visibility("default"))) AOTITorchError
aoti_torch_get_current_cuda_stream(int32_t device_index, void** stream);

namespace narrowcast::python {
namespace {

// Indexed by DType.
const auto& torch_dtypes() {
  static const std::array dtypes{-1,
                                 aoti_torch_dtype_float32(),
                                 aoti_torch_dtype_float16(),
                                 aoti_torch_dtype_bfloat16(),
                                 aoti_torch_dtype_float8_e4m3fn(),
                                 aoti_torch_dtype_float8_e4m3fnuz(),
                                 aoti_torch_dtype_float8_e5m2(),
                                 torch_dtype_float8_e8m0fnu(),
                                 aoti_torch_dtype_int8(),
                                 aoti_torch_dtype_uint8(),
                                 aoti_torch_dtype_int32()};
  return dtypes;
}

template <class T>
T get(AOTITorchError (*getter)(AtenTensorHandle, T*), const Tensor& tensor) {
  T value{};
  TORCH_ERROR_CODE_CHECK(getter(tensor.get(), &value));
  return value;
}

std::string device_name(int32_t type, int32_t index) {
  if (type == aoti_torch_device_type_cpu()) return "cpu";
  return type == aoti_torch_device_type_cuda() ? "cuda:" + std::to_string(index) : "another kind of device";
}

}  // namespace

Call::Call(const Tensor& first)
    : device_type_(get(aoti_torch_get_device_type, first)),
      device_index_(get(aoti_torch_get_device_index, first)) {
  if (device_type_ != aoti_torch_device_type_cuda()) return;
  // Unlike the library's own guard, torch's leaves no context behind on the device that it returns to.
  if (torch::stable::accelerator::getCurrentDeviceIndex() != device_index_) guard_.emplace(device_index_);
}

void Call::check_device(std::string_view name, const Tensor& tensor) const {
  const int32_t type = get(aoti_torch_get_device_type, tensor);
  const int32_t index = get(aoti_torch_get_device_index, tensor);
  if (type != device_type_ || (type != aoti_torch_device_type_cpu() && index != device_index_)) {
    refuse(std::string(name) + " is on " + device_name(type, index) + ", and the input on " +
           device_name(device_type_, device_index_) + "; move them to one device");
  }
}

TensorView Call::view(std::string_view name, const Tensor& tensor) const {
  check_device(name, tensor);
  const auto& dtypes = torch_dtypes();
  const auto* const dtype = std::ranges::find(dtypes, get(aoti_torch_get_dtype, tensor));
  if (dtype == dtypes.end()) {
    refuse(std::string(name) + " has the dtype " + torch::headeronly::toString(tensor.scalar_type()) +
           ", which narrowcast does not take; use float32 for values and int32 for counts");
  }
  const auto rank = static_cast<size_t>(get(aoti_torch_get_dim, tensor));
  return {get(aoti_torch_get_data_ptr, tensor), static_cast<DType>(dtype - dtypes.begin()),
          Dims(std::span(get(aoti_torch_get_sizes, tensor), rank)),
          Dims(std::span(get(aoti_torch_get_strides, tensor), rank))};
}

TensorView Call::view(std::string_view name, const MaybeTensor& tensor) const {
  return tensor ? view(name, *tensor) : TensorView{};
}

const Tensor& Call::copy_of(const Tensor& tensor, const TensorLayout& layout) {
  const Tensor& copy = temporaries_.emplace_back(allocate(layout));
  TORCH_ERROR_CODE_CHECK(aoti_torch_copy_(copy.get(), tensor.get(), 0));
  return copy;
}

TensorView Call::rows(std::string_view name, const Tensor& tensor) {
  const TensorView direct = view(name, tensor);
  if (direct.has_rows() || direct.shape.rank() == 0) return direct;
  return view(name, copy_of(tensor, {direct.dtype, direct.shape, contiguous_strides(direct.shape)}));
}

TensorView Call::output_rows(std::string_view name, const Tensor& tensor) {
  const TensorView direct = view(name, tensor);
  for (int i = 0; i < direct.shape.rank(); ++i) {
    if (direct.shape[i] > 1 && direct.strides[i] == 0 && tensor.numel() > 0) {
      refuse(std::string(name) + " is expanded, so its elements overlap; give it memory of its own");
    }
  }
  const TensorView result = rows(name, tensor);
  if (result.data != direct.data) copies_back_.emplace_back(tensor, temporaries_.back());
  return result;
}

TensorView Call::rows_or_columns(std::string_view name, const Tensor& tensor) {
  const TensorView direct = view(name, tensor);
  if (direct.has_rows()) return direct;
  const bool as_it_is = device().is_gpu() && direct.shape.rank() == 2 && size_of(direct.dtype) > 1 &&
                        api::is_transposed(direct);
  return as_it_is ? direct : rows(name, tensor);
}

TensorView Call::output_pages(std::string_view name, const Tensor& tensor) {
  const TensorView direct = view(name, tensor);
  return api::paged_rows(direct) ? direct : output_rows(name, tensor);
}

TensorView Call::laid_out(std::string_view name, const MaybeTensor& tensor, const TensorLayout& layout) {
  if (!tensor) return {};
  const TensorView direct = view(name, *tensor);
  const Dims strides = direct.shape == layout.shape ? layout.strides : contiguous_strides(direct.shape);
  for (int i = 0; i < direct.shape.rank(); ++i) {
    if (direct.shape[i] > 1 && direct.strides[i] != strides[i]) {
      return view(name, copy_of(*tensor, {direct.dtype, direct.shape, strides}));
    }
  }
  return direct;
}

TensorView Call::bias(std::string_view name, const MaybeTensor& tensor) {
  return tensor && tensor->dim() == 2 && tensor->size(0) > 1 && tensor->size(1) > 1
             ? rows(name, *tensor)
             : laid_out(name, tensor, {});
}

ExpertIds Call::ids(const Tensor& tensor) {
  const int32_t dtype = get(aoti_torch_get_dtype, tensor);
  if (tensor.dim() != 2 || (dtype != aoti_torch_dtype_int32() && dtype != aoti_torch_dtype_int64()))
    refuse("ids must be [T, k], in int32 or int64");
  const RowSlots all = slots("ids", tensor);
  if (all.bytes_each == 4) return {static_cast<const int32_t*>(all.data), all.shape[0], all.shape[1]};
  return {static_cast<const int64_t*>(all.data), all.shape[0], all.shape[1]};
}

RowSlots Call::slots(std::string_view name, const Tensor& tensor) {
  check_device(name, tensor);
  const int32_t dtype = get(aoti_torch_get_dtype, tensor);
  const Dims shape(std::span(get(aoti_torch_get_sizes, tensor), tensor.dim()));
  const void* data =
      get(aoti_torch_get_data_ptr,
          tensor.is_contiguous() ? tensor : temporaries_.emplace_back(torch::stable::contiguous(tensor)));
  if (dtype == aoti_torch_dtype_int32()) return {static_cast<const int32_t*>(data), shape};
  if (dtype != aoti_torch_dtype_int64()) refuse(std::string(name) + " must be int32 or int64");
  return {static_cast<const int64_t*>(data), shape};
}

Tensor Call::allocate(const TensorLayout& layout) const {
  AtenTensorHandle handle = nullptr;
  if (aoti_torch_empty_strided(layout.shape.rank(), layout.shape.begin(), layout.strides.begin(),
                               torch_dtypes()[static_cast<size_t>(layout.dtype)], device_type_, device_index_,
                               &handle) != AOTI_TORCH_SUCCESS) {
    out_of_memory("torch could not allocate " + std::to_string(layout.bytes()) + " bytes on " +
                  device_name(device_type_, device_index_));
  }
  return Tensor(handle);
}

TensorView Call::allocate(const TensorLayout& layout, std::vector<Tensor>& outputs) const {
  if (layout.dtype == DType::none) return {};
  return layout.view(get(aoti_torch_get_data_ptr, outputs.emplace_back(allocate(layout))));
}

MaybeTensor Call::borrow(const TensorView& view) const {
  if (!view.present()) return std::nullopt;
  AtenTensorHandle handle = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch_create_tensor_from_blob(
      view.data, view.shape.rank(), view.shape.begin(), view.strides.begin(), 0,
      torch_dtypes()[static_cast<size_t>(view.dtype)], device_type_, device_index_, &handle));
  return Tensor(handle);
}

Device Call::device() const {
  return device_type_ == aoti_torch_device_type_cpu() ? Device::cpu() : Device::gpu(device_index_);
}

Context Call::context(size_t workspace_bytes) {
  Context context;
  if (device_type_ == aoti_torch_device_type_cpu()) {
    context.parallel_for = [](int64_t count, int64_t grain, ParallelFunc body, void* state) {
      TORCH_ERROR_CODE_CHECK(torch_parallel_for(0, count, grain, body, state));
    };
  } else {
    context.device = Device::gpu(device_index_);
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(device_index_, &context.stream));
  }
  if (workspace_bytes > 0) {
    // From torch's allocator on every call, so that no two streams or graphs share it.
    const TensorView memory =
        allocate({DType::uint8, {static_cast<int64_t>(workspace_bytes)}, {1}}, temporaries_);
    context.workspace = {static_cast<std::byte*>(memory.data), workspace_bytes};
  }
  return context;
}

void Call::finish(const Status& status) {
  raise_on_error(status);
  for (const auto& [to, from] : copies_back_)
    TORCH_ERROR_CODE_CHECK(aoti_torch_copy_(to.get(), from.get(), 0));
}

}  // namespace narrowcast::python

#include "api/arguments.hpp"

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "api/geometry.hpp"
#include "api/message.hpp"
#include "narrowcast/formats/scalar.hpp"

namespace narrowcast::api {
namespace {

// One number may have any shape, and one for each token may lack its last dimension of 1.
bool same_shape(const Dims& given, const Dims& expected) {
  if (!given.valid()) return false;
  if (given == expected) return true;
  const auto ones = [](const Dims& dims) {
    return std::ranges::all_of(dims, [](int64_t size) { return size == 1; });
  };
  if (ones(given) && ones(expected)) return true;
  return expected.back() == 1 && std::equal(given.begin(), given.end(), expected.begin(), expected.end() - 1);
}

bool same_strides(const TensorView& view, const Dims& expected) {
  if (view.strides.rank() != view.shape.rank()) return false;
  if (element_count(view.shape) == 0) return true;
  for (int i = 0; i < view.shape.rank(); ++i) {
    if (view.shape[i] > 1 && view.strides[i] != expected[i]) return false;
  }
  return true;
}

}  // namespace

void Arguments::fail(Status status) {
  if (status_.ok()) status_ = std::move(status);
}

bool Arguments::check_type(std::string_view name, const TensorView& view, DType expected) {
  if (view.dtype == expected) return expected != DType::none && status_.ok();
  if (expected == DType::none) {
    fail(invalid(name, " was given, but the scheme has none; leave it out, or change the scheme"));
  } else {
    fail(invalid(name, " is ", view.dtype, "; it must be ", expected));
  }
  return false;
}

bool Arguments::check_type_and_shape(std::string_view name, const TensorView& view,
                                     const TensorLayout& expected) {
  if (check_type(name, view, expected.dtype) && view.shape != expected.shape)
    fail(invalid(name, " has shape ", view.shape, "; it must have shape ", expected.shape));
  return status_.ok() && expected.dtype != DType::none;
}

DType Arguments::float_type(std::string_view name, const TensorView& view) {
  if (!formats::holds_floats(view.dtype))
    fail(invalid(name, " is ", view.dtype, "; it must be fp32, fp16 or bf16"));
  return view.dtype;
}

void Arguments::add(const Footprint& footprint, int alignment) {
  if (footprint.width == 0 || footprint.count == 0) return;
  if (footprint.begin == 0)
    return fail(invalid(footprint.name, " is a null pointer; it must point to its elements"));
  if (footprint.begin % alignment != 0) {
    return fail(invalid(footprint.name, " is misaligned; its address must be a multiple of ", alignment));
  }
  footprints_.at(count_++) = footprint;
}

problem::Matrix Arguments::rows(std::string_view name, const TensorView& view, const TensorLayout& expected,
                                Access access) {
  if (!check_type_and_shape(name, view, expected)) return {};
  const int64_t columns = view.shape.back();
  const int64_t count = columns == 0 ? 0 : element_count(view.shape) / columns;
  const std::optional<int64_t> stride = row_stride(view);
  if (!stride || std::abs(static_cast<double>(*stride)) * static_cast<double>(count) > 0x1p60) {
    fail(invalid(name, " has shape ", view.shape, " and strides ", view.strides,
                 "; its last stride must be 1, and one stride must step through all its rows"));
    return {};
  }
  if (access == Access::write && count > 1 && std::abs(*stride) < columns) {
    fail(invalid(name, " has strides ", view.strides, ", so its rows overlap; each needs ", columns,
                 " elements"));
    return {};
  }
  const int size = size_of(view.dtype);
  const int64_t row_bytes = *stride * size;
  const uintptr_t lowest =
      reinterpret_cast<uintptr_t>(view.data) + std::min<int64_t>(0, (count - 1) * row_bytes);
  add({name, view.data == nullptr ? 0 : lowest, static_cast<uint64_t>(columns * size),
       static_cast<uint64_t>(std::abs(row_bytes)), static_cast<uint64_t>(count), access},
      size);
  return {static_cast<std::byte*>(view.data), row_bytes};
}

problem::Matrix Arguments::matrices(std::string_view name, const TensorView& view,
                                    const TensorLayout& expected) {
  if (!check_type_and_shape(name, view, expected)) return {};
  if (static_cast<double>(view.shape[0]) * static_cast<double>(view.strides[0]) +
          static_cast<double>(view.shape[1]) * static_cast<double>(view.strides[1]) >
      0x1p60) {
    fail(invalid(name, " has strides ", view.strides, ", which reach past any memory"));
    return {};
  }
  add({.name = name,
       .begin = reinterpret_cast<uintptr_t>(view.data),
       .width = TensorLayout{view.dtype, view.shape, view.strides}.bytes()},
      size_of(view.dtype));
  return {static_cast<std::byte*>(view.data), view.strides[1] * size_of(view.dtype)};
}

problem::Matrix Arguments::pages(std::string_view name, const TensorView& view, const TensorLayout& expected,
                                 problem::Pages& result) {
  result = {.rows_per_run = formats::IndexDivisor(INT32_MAX)};
  if (view.has_rows()) return rows(name, view, expected, Access::write);
  if (!check_type_and_shape(name, view, expected)) return {};
  const std::optional<PagedRows> paged = paged_rows(view);
  if (!paged) {
    fail(invalid(
        name, " has shape ", view.shape, " and strides ", view.strides,
        "; its last stride must be 1, and at most three must step through its rows, with no overlap"));
    return {};
  }
  add({.name = name,
       .begin = reinterpret_cast<uintptr_t>(view.data),
       .width = TensorLayout{view.dtype, view.shape, view.strides}.bytes(),
       .access = Access::write},
      1);
  result = {formats::IndexDivisor(paged->sizes[0]), formats::IndexDivisor(paged->sizes[1]), paged->strides[1],
            paged->strides[2]};
  return {static_cast<std::byte*>(view.data), paged->strides[0]};
}

void Arguments::integers(std::string_view name, const void* data, int64_t count, int bytes_each) {
  add({.name = name,
       .begin = reinterpret_cast<uintptr_t>(data),
       .width = static_cast<uint64_t>(count * bytes_each)},
      bytes_each);
}

problem::Matrix Arguments::float_rows(std::string_view name, const TensorView& view, const Dims& shape,
                                      Access access) {
  return rows(name, view, {float_type(name, view), shape}, access);
}

problem::Array Arguments::array(std::string_view name, const TensorView& view, const TensorLayout& expected,
                                Access access) {
  if (!check_type(name, view, expected.dtype)) return {};
  if (!same_shape(view.shape, expected.shape)) {
    fail(invalid(name, " has shape ", view.shape, "; it must have shape ", expected.shape));
  } else if (!same_strides(view, expected.strides)) {
    fail(invalid(name, " has strides ", view.strides, "; it must have strides ", expected.strides));
  } else {
    add({.name = name,
         .begin = reinterpret_cast<uintptr_t>(view.data),
         .width = expected.bytes(),
         .access = access},
        size_of(view.dtype));
  }
  return {static_cast<std::byte*>(view.data), view.dtype};
}

problem::Array Arguments::float_array(std::string_view name, const TensorView& view, TensorLayout expected,
                                      Access access) {
  expected.dtype = float_type(name, view);
  return array(name, view, expected, access);
}

problem::Scales Arguments::scales(const PartNames& names, const QuantizedView& q,
                                  const QuantizedLayout& layout, Access access) {
  return {array(names.scale, q.scale, layout.scale, access),
          array(names.zero_point, q.zero_point, layout.zero_point, access),
          array(names.global_scale, q.global_scale, layout.global_scale, access)};
}

problem::Array Arguments::offset(const PartNames& names, const QuantizedView& q,
                                 const QuantizedLayout& layout, Access access) {
  if (!q.offset.present()) return {};
  if (q.scheme.zero_point)
    fail(invalid(names.offset, " takes the place of a zero point; leave one of them out"));
  if (formats::is_tiled(q.scheme.scale_layout)) {
    fail(invalid(names.offset, " cannot have the layout ", q.scheme.scale_layout,
                 "; use one that is not tiled"));
  }
  return float_array(names.offset, q.offset, layout.scale, access);
}

void Arguments::workspace(std::span<std::byte> workspace, size_t needed) {
  if (workspace.size() < needed) {
    return fail(invalid("the workspace has ", workspace.size(), " bytes; it needs ", needed));
  }
  add({.name = "the workspace",
       .begin = reinterpret_cast<uintptr_t>(workspace.data()),
       .width = needed,
       .access = Access::write},
      1);
}

bool Arguments::Footprint::reaches(const Footprint& other) const {
  if (other.begin < begin) return false;
  const uint64_t distance = other.begin - begin;
  if (distance >= (count - 1) * pitch + width) return false;
  // Column slices of one buffer interleave without touching.
  if (count == 1 || pitch == 0 || (other.count > 1 && other.pitch != pitch)) return true;
  return distance % pitch < width || distance % pitch + other.width > pitch;
}

Status Arguments::finish() {
  NC_RETURN_IF_ERROR(std::move(status_));
  const std::span all(footprints_.data(), count_);
  for (const Footprint& output : all) {
    if (output.access != Access::write) continue;
    for (const Footprint& other : all) {
      if (&other != &output && (output.reaches(other) || other.reaches(output))) {
        return invalid(output.name, " overlaps ", other.name,
                       " in memory; give each output memory of its own");
      }
    }
  }
  return {};
}

}  // namespace narrowcast::api

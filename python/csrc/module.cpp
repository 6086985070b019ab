// What needs no tensors. Loading this module also registers the operators.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "matmul/run.hpp"
#include "narrowcast/formats/element.hpp"
#include "narrowcast/narrowcast.hpp"
#include "python/csrc/errors.hpp"
#include "python/csrc/scheme_code.hpp"
#include "python/csrc/tuning.hpp"

namespace py = pybind11;
using namespace narrowcast;
using namespace py::literals;
using python::Number;
using python::raise_on_error;

namespace {

DeviceFacts device_facts(int index) {
  DeviceFacts facts;
  raise_on_error(gpu_facts(index, facts));
  return facts;
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  set_warning_handler([](const std::string& message) {
    // torch's operators run without the GIL.
    const py::gil_scoped_acquire gil;
    if (PyErr_WarnEx(PyExc_RuntimeWarning, message.c_str(), 1) == 0) return;
    PyErr_Clear();
    throw std::runtime_error(message);
  });
  const BuildInfo build = build_info();
  module.attr("version") = build.version;
  module.attr("backend") = build.backend;
  module.attr("architectures") = build.architectures;
  module.attr("runtime_major") = build.runtime_major;

  // Both are in the order of their enumerations.
  py::dict format_table;
  for (int index = 0; index < formats::kFormatCount; ++index) {
    const auto format = static_cast<Format>(index);
    format_table[py::cast(name(format))] =
        py::dict("bits"_a = formats::code_bits(format), "storage"_a = name(formats::storage_dtype(format)),
                 "has_nan"_a = formats::has_nan(format));
  }
  module.attr("formats") = format_table;
  py::list activations;
  for (int index = 0; index < kActivationCount; ++index)
    activations.append(name(static_cast<Activation>(index)));
  module.attr("activations") = activations;

  module.def("validate_scheme", [](int64_t code, Number code_max, Number min_scale, Number amax_limit) {
    raise_on_error(validate(python::scheme_of(code, code_max, min_scale, amax_limit)));
  });

  module.def("presets", [] {
    py::dict table;
    for (const auto& [preset, scheme] : presets::all()) {
      table[py::cast(preset)] =
          py::dict(py::arg("format") = name(scheme.format),
                   py::arg("block") = py::make_tuple(scheme.block.rows, scheme.block.columns),
                   py::arg("scale_format") = name(scheme.scale_format),
                   py::arg("pow2") = scheme.pow2 == Pow2::none ? py::none() : py::cast(name(scheme.pow2)),
                   py::arg("zero_point") = scheme.zero_point);
    }
    return table;
  });

  module.def("is_plan", [](const std::string& text) { return parse_plan(text).has_value(); });
  module.def("force_plan", [](const std::string& text) { python::forced_plan = parse_plan(text); });

  using Entry = std::tuple<std::string, std::string, int64_t, int64_t, int64_t, int64_t, std::string>;
  module.def("install_table", [](const std::vector<Entry>& entries) {
    auto table = std::make_shared<TuningTable>();
    for (const auto& [device, types, n, k, first_m, last_m, text] : entries) {
      if (const auto plan = parse_plan(text)) table->set({device, types, n, k}, first_m, last_m, *plan);
    }
    python::InstalledTable::set(table);
  });

  module.def("prepack_helps", [](int index, int64_t scheme, bool has_offset) {
    return prepack_helps(device_facts(index), python::scheme_of(scheme),
                         has_offset ? DType::fp32 : DType::none);
  });

  module.def("prepacked_size", [](const std::vector<int64_t>& sizes, int64_t scheme, int offset_dtype) {
    return prepacked_size({python::scheme_of(scheme), Dims(sizes), static_cast<DType>(offset_dtype)});
  });

  py::class_<DeviceFacts>(module, "DeviceFacts")
      .def_readonly("name", &DeviceFacts::name)
      .def_readonly("architecture", &DeviceFacts::architecture)
      .def_readonly("multiprocessors", &DeviceFacts::multiprocessors)
      .def_readonly("wave_size", &DeviceFacts::wave_size)
      .def_readonly("dependent_launch", &DeviceFacts::dependent_launch)
      .def_property_readonly("matmul_families",
                             [](const DeviceFacts& facts) {
                               std::vector<std::string_view> names;
                               raise_on_error(matmul_families(facts, names));
                               if (matmul::uses_library(facts)) names.insert(names.end() - 1, "library");
                               return names;
                             })
      .def_property_readonly("native_fp8", [](const DeviceFacts& facts) { return name(facts.native_fp8); });
  module.def("gpu_count", gpu_count);
  module.def("gpu_facts", device_facts);
}

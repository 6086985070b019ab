// What needs no tensors. Loading this module also registers the operators.
// It keeps to Python's stable ABI, so that one wheel serves every version. No binding library does so
// for 3.10.
#include <Python.h>

#include <array>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "matmul/run.hpp"
#include "narrowcast/formats/element.hpp"
#include "narrowcast/narrowcast.hpp"
#include "python/csrc/errors.hpp"
#include "python/csrc/scheme_code.hpp"
#include "python/csrc/tuning.hpp"

namespace narrowcast::python {
namespace {

// Python's own exception is already set.
struct PythonError : std::exception {};

template <class Result>
Result checked(Result result) {
  if (!result) throw PythonError();
  return result;
}

template <class... Targets>
void parse(PyObject* arguments, const char* format, Targets&... targets) {
  checked(PyArg_ParseTuple(arguments, format, &targets...));
}

// For Py_BuildValue's "N", which takes over the reference.
PyObject* text_of(std::string_view text) {
  // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): the size is passed too
  return PyUnicode_FromStringAndSize(text.data(), std::ssize(text));
}

template <class Make>
PyObject* tuple_of(size_t count, Make make) {
  PyObject* tuple = checked(PyTuple_New(static_cast<Py_ssize_t>(count)));
  for (size_t i = 0; i < count; ++i) PyTuple_SetItem(tuple, static_cast<Py_ssize_t>(i), checked(make(i)));
  return tuple;
}

// They are borrowed.
std::vector<PyObject*> items_of(PyObject* tuple) {
  checked(PyTuple_Size(tuple) >= 0);
  std::vector<PyObject*> items(PyTuple_Size(tuple));
  for (Py_ssize_t i = 0; i < std::ssize(items); ++i) items[i] = PyTuple_GetItem(tuple, i);
  return items;
}

Number number_of(PyObject* value) { return value == Py_None ? Number() : Number(PyFloat_AsDouble(value)); }

PyObject* none() { return Py_BuildValue(""); }

DeviceFacts facts_of(int index) {
  DeviceFacts facts;
  raise_on_error(gpu_facts(index, facts));
  return facts;
}

// This and the next are in the order of their enumerations.
PyObject* format_table() {
  PyObject* rows = tuple_of(formats::kFormatCount, [](size_t index) {
    const auto format = static_cast<Format>(index);
    return Py_BuildValue("N{sisNsN}", text_of(name(format)), "bits", formats::code_bits(format), "storage",
                         text_of(name(formats::storage_dtype(format))), "has_nan",
                         PyBool_FromLong(formats::has_nan(format)));
  });
  return PyObject_CallFunction(reinterpret_cast<PyObject*>(&PyDict_Type), "(N)", rows);
}

PyObject* activation_names() {
  return tuple_of(kActivationCount,
                  [](size_t index) { return text_of(name(static_cast<Activation>(index))); });
}

PyObject* get_presets(PyObject* /*arguments*/) {
  return tuple_of(presets::all_with_zero_points().size(), [](size_t index) {
    const auto& [preset, scheme] = presets::all_with_zero_points()[index];
    return Py_BuildValue("NL", text_of(preset), code_of(scheme));
  });
}

PyObject* validate_scheme(PyObject* arguments) {
  int64_t code = 0;
  std::array<PyObject*, 3> given{};
  parse(arguments, "LOOO", code, given[0], given[1], given[2]);
  const Scheme scheme = scheme_of(code, number_of(given[0]), number_of(given[1]), number_of(given[2]));
  checked(PyErr_Occurred() == nullptr);
  raise_on_error(validate(scheme));
  return none();
}

std::optional<LinearPlan> plan_of(PyObject* arguments) {
  const char* text = nullptr;
  parse(arguments, "s", text);
  return parse_plan(text);
}

PyObject* is_plan(PyObject* arguments) { return PyBool_FromLong(plan_of(arguments).has_value()); }

PyObject* force_plan(PyObject* arguments) {
  forced_plan = plan_of(arguments);
  return none();
}

PyObject* install_table(PyObject* entries) {
  auto table = std::make_shared<TuningTable>();
  for (PyObject* entry : items_of(entries)) {
    std::array<const char*, 3> texts{};
    std::array<int64_t, 4> sizes{};
    auto& [device, types, plan_name] = texts;
    auto& [n, k, first_m, last_m] = sizes;
    parse(entry, "ssLLLLs", device, types, n, k, first_m, last_m, plan_name);
    if (const auto plan = parse_plan(plan_name)) table->set({device, types, n, k}, first_m, last_m, *plan);
  }
  InstalledTable::set(table);
  return none();
}

PyObject* get_prepack_helps(PyObject* arguments) {
  int index = 0;
  int64_t scheme = 0;
  int has_offset = 0;
  parse(arguments, "iLp", index, scheme, has_offset);
  return PyBool_FromLong(
      prepack_helps(facts_of(index), scheme_of(scheme), has_offset != 0 ? DType::fp32 : DType::none));
}

PyObject* get_prepacked_size(PyObject* arguments) {
  PyObject* shape = nullptr;
  int64_t scheme = 0;
  int offset_dtype = 0;
  parse(arguments, "OLi", shape, scheme, offset_dtype);
  std::vector<int64_t> sizes;
  for (PyObject* size : items_of(shape)) sizes.push_back(PyLong_AsLongLong(size));
  checked(PyErr_Occurred() == nullptr);
  return PyLong_FromSize_t(
      prepacked_size({scheme_of(scheme), Dims(sizes), static_cast<DType>(offset_dtype)}));
}

PyObject* get_gpu_count(PyObject* /*arguments*/) { return PyLong_FromLong(gpu_count()); }

DeviceFacts facts_of(PyObject* arguments) {
  int index = 0;
  parse(arguments, "i", index);
  return facts_of(index);
}

PyObject* get_gpu_facts(PyObject* arguments) {
  const DeviceFacts facts = facts_of(arguments);
  return Py_BuildValue("{sNsNsisisNsN}", "name", text_of(facts.name), "architecture",
                       text_of(facts.architecture), "multiprocessors", facts.multiprocessors, "wave_size",
                       facts.wave_size, "dependent_launch", PyBool_FromLong(facts.dependent_launch),
                       "native_fp8", text_of(name(facts.native_fp8)));
}

PyObject* get_matmul_families(PyObject* arguments) {
  const DeviceFacts facts = facts_of(arguments);
  std::vector<std::string_view> names;
  raise_on_error(matmul_families(facts, names));
  if (matmul::uses_library(facts)) names.insert(names.end() - 1, "library");
  return tuple_of(names.size(), [&](size_t index) { return text_of(names[index]); });
}

template <PyObject* (*Function)(PyObject*)>
constexpr PyMethodDef method(const char* name) {
  const auto call = [](PyObject* /*module*/, PyObject* arguments) -> PyObject* {
    try {
      return Function(arguments);
    } catch (const PythonError&) {
      return nullptr;
    } catch (const std::invalid_argument& error) {
      PyErr_SetString(PyExc_ValueError, error.what());
    } catch (const std::exception& error) {
      PyErr_SetString(PyExc_RuntimeError, error.what());
    }
    return nullptr;
  };
  return {name, call, METH_VARARGS, nullptr};
}

// torch's operators run without the GIL.
void warn(const std::string& message) {
  const PyGILState_STATE state = PyGILState_Ensure();
  const bool raised = PyErr_WarnEx(PyExc_RuntimeWarning, message.c_str(), 1) != 0;
  PyErr_Clear();
  PyGILState_Release(state);
  if (raised) throw std::runtime_error(message);
}

PyObject* make_module() {
  static std::array methods{method<get_presets>("presets"),
                            method<validate_scheme>("validate_scheme"),
                            method<is_plan>("is_plan"),
                            method<force_plan>("force_plan"),
                            method<install_table>("install_table"),
                            method<get_prepack_helps>("prepack_helps"),
                            method<get_prepacked_size>("prepacked_size"),
                            method<get_gpu_count>("gpu_count"),
                            method<get_gpu_facts>("gpu_facts"),
                            method<get_matmul_families>("matmul_families"),
                            PyMethodDef{}};
  static PyModuleDef definition{
      PyModuleDef_HEAD_INIT, "_native", nullptr, -1, methods.data(), {}, {}, {}, {}};
  set_warning_handler(warn);
  PyObject* module = PyModule_Create(&definition);
  const BuildInfo build = build_info();
  PyObject* constants =
      Py_BuildValue("{sNsNsNsisNsN}", "version", text_of(build.version), "backend", text_of(build.backend),
                    "architectures", text_of(build.architectures), "runtime_major", build.runtime_major,
                    "formats", format_table(), "activations", activation_names());
  if (module == nullptr || constants == nullptr || PyDict_Update(PyModule_GetDict(module), constants) != 0)
    return nullptr;
  Py_DECREF(constants);
  return module;
}

}  // namespace
}  // namespace narrowcast::python

// NOLINTNEXTLINE(*-reserved-identifier, *-identifier-naming): Python looks for this name
PyMODINIT_FUNC PyInit__native() { return narrowcast::python::make_module(); }

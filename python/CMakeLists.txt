find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)

# Finds an installed Python package's folder without importing it.
function(narrowcast_find_python_package name result)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c "import importlib.util as u; print(u.find_spec('${name}').submodule_search_locations[0])"
    OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE RESULT_VARIABLE failed ERROR_QUIET)
  if(failed)
    message(FATAL_ERROR "The Python module needs ${name}; install it for ${Python_EXECUTABLE}.")
  endif()
  set(${result} ${folder} PARENT_SCOPE)
endfunction()

narrowcast_find_python_package(pybind11 pybind11_folder)
narrowcast_find_python_package(torch torch_folder)
find_package(pybind11 CONFIG REQUIRED HINTS ${pybind11_folder}/share/cmake/pybind11)

# An empty libtorch.so to link against. At run time its name resolves to whichever torch is loaded.
file(CONFIGURE OUTPUT empty.cpp CONTENT "")
add_library(torch_stub SHARED ${CMAKE_CURRENT_BINARY_DIR}/empty.cpp)
set_target_properties(torch_stub PROPERTIES OUTPUT_NAME torch)

# Apart from the module, since torch's headers include a pybind11 of their own.
add_library(narrowcast_operators OBJECT
  csrc/expert_operators.cpp csrc/fused_operators.cpp csrc/layer_operators.cpp csrc/library.cpp
  csrc/linear_operators.cpp csrc/operators.cpp csrc/product.cpp csrc/tensors.cpp)
narrowcast_configure(narrowcast_operators)
target_include_directories(narrowcast_operators SYSTEM PRIVATE ${torch_folder}/include)
target_compile_definitions(narrowcast_operators PRIVATE TORCH_TARGET_VERSION=0x020b000000000000)
set_target_properties(narrowcast_operators PROPERTIES CXX_VISIBILITY_PRESET hidden)

pybind11_add_module(_native MODULE NO_EXTRAS csrc/module.cpp)
narrowcast_configure(_native)
target_link_libraries(_native PRIVATE narrowcast_operators narrowcast -Wl,--no-as-needed torch_stub -Wl,--as-needed)
# Keeps our copy of the CUDA runtime apart from torch's.
target_link_options(_native PRIVATE -Wl,--exclude-libs,ALL)
set_target_properties(_native PROPERTIES SKIP_BUILD_RPATH ON)
if(NC_BACKEND STREQUAL "hip")
  # Used only where torch has not loaded a HIP runtime of its own.
  get_filename_component(hip_folder ${NC_HIP_LIBRARY} DIRECTORY)
  target_link_options(_native PRIVATE -Wl,-rpath,${hip_folder})
endif()
install(TARGETS _native DESTINATION narrowcast)

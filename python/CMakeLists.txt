find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)

# Finds torch's folder without importing it.
execute_process(
  COMMAND ${Python_EXECUTABLE} -c "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
  OUTPUT_VARIABLE torch_folder OUTPUT_STRIP_TRAILING_WHITESPACE RESULT_VARIABLE failed ERROR_QUIET)
if(failed)
  message(FATAL_ERROR "The Python module needs torch; install it for ${Python_EXECUTABLE}.")
endif()

# An empty libtorch.so to link against. At run time its name resolves to whichever torch is loaded.
file(CONFIGURE OUTPUT empty.cpp CONTENT "")
add_library(torch_stub SHARED ${CMAKE_CURRENT_BINARY_DIR}/empty.cpp)
set_target_properties(torch_stub PROPERTIES OUTPUT_NAME torch)

add_library(narrowcast_operators OBJECT
  csrc/expert_operators.cpp csrc/floor_operator.cpp csrc/fused_operators.cpp csrc/layer_operators.cpp
  csrc/library.cpp csrc/linear_operators.cpp csrc/operators.cpp csrc/product.cpp csrc/tensors.cpp)
narrowcast_configure(narrowcast_operators)
target_include_directories(narrowcast_operators SYSTEM PRIVATE ${torch_folder}/include)
target_compile_definitions(narrowcast_operators PRIVATE TORCH_TARGET_VERSION=0x020b000000000000)
set_target_properties(narrowcast_operators PROPERTIES CXX_VISIBILITY_PRESET hidden)

Python_add_library(_native MODULE csrc/library_shim.cpp csrc/module.cpp)
target_compile_definitions(_native PRIVATE Py_LIMITED_API=0x030A0000)
narrowcast_configure(_native)
target_link_libraries(_native PRIVATE
  narrowcast_operators narrowcast_floor narrowcast -Wl,--no-as-needed torch_stub -Wl,--as-needed)
# Keeps our copy of the CUDA runtime, and of the shim's functions, apart from torch's.
file(CONFIGURE OUTPUT exports.map CONTENT "{ global: PyInit__native; local: *; };\n")
target_link_options(_native PRIVATE -Wl,--version-script=${CMAKE_CURRENT_BINARY_DIR}/exports.map)
set_target_properties(_native PROPERTIES SKIP_BUILD_RPATH ON SUFFIX .abi3.so)
if(NC_BACKEND STREQUAL "hip")
  # Used only where torch has not loaded a HIP runtime of its own.
  get_filename_component(hip_folder ${NC_HIP_LIBRARY} DIRECTORY)
  target_link_options(_native PRIVATE -Wl,-rpath,${hip_folder})
endif()
install(TARGETS _native DESTINATION narrowcast)

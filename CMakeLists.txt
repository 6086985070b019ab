cmake_minimum_required(VERSION 3.25)
project(narrowcast VERSION 0.1.0 LANGUAGES CXX)

option(NARROWCAST_TESTS "Build the tests; needs GoogleTest" OFF)
option(NARROWCAST_SIMULATOR "Also run the tests on simulated GPUs; needs Boost.Context" OFF)
option(NARROWCAST_BENCH "Build narrowcast-bench; needs Google Benchmark" OFF)
option(NARROWCAST_PYTHON "Build the Python module; needs torch's headers and pybind11" OFF)
option(NARROWCAST_SANITIZE "Build host code with ASan and UBSan" OFF)
option(NARROWCAST_WERROR "Treat warnings as errors" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_EXTENSIONS OFF)

include(GNUInstallDirs)
include(cmake/backend.cmake)
include(cmake/targets.cmake)

# All that is the same on every back end, the simulator included.
add_library(narrowcast_core OBJECT
  src/api/arguments.cpp
  src/api/elementwise.cpp
  src/api/geometry.cpp
  src/api/linear.cpp
  src/api/operand.cpp
  src/api/prepack.cpp
  src/api/quantize.cpp
  src/api/scheme.cpp
  src/api/tuning.cpp
  src/cpu_ref/elementwise.cpp
  src/cpu_ref/linear.cpp
  src/cpu_ref/prepack.cpp
  src/cpu_ref/producers.cpp
  src/cpu_ref/quantize.cpp
  src/cpu_ref/scales.cpp
  src/gpu/backend.cpp
  src/plan/elementwise.cpp
  src/plan/hopper.cpp
  src/plan/linear.cpp
  src/plan/linear_cost.cpp
  src/plan/quantize.cpp
  src/plan/quantize_args.cpp
  src/plan/select.cpp)
narrowcast_configure(narrowcast_core)

add_library(narrowcast STATIC $<TARGET_OBJECTS:narrowcast_core>)
add_library(narrowcast::narrowcast ALIAS narrowcast)
narrowcast_configure(narrowcast)
target_compile_features(narrowcast PUBLIC cxx_std_20)
target_include_directories(narrowcast PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
if(NC_BACKEND STREQUAL "none")
  target_sources(narrowcast PRIVATE src/gpu/no_runtime.cpp)
else()
  target_sources(narrowcast PRIVATE src/${NC_BACKEND}/runtime.cpp)
  narrowcast_add_kernels(narrowcast ${NC_KERNEL_LANGUAGE})
  narrowcast_use_runtime(narrowcast)
endif()
if(NC_ARCHITECTURES MATCHES "sm_90a")
  add_library(narrowcast_hopper OBJECT)
  narrowcast_configure(narrowcast_hopper -gencode=arch=compute_90a,code=sm_90a)
  narrowcast_add_shares(narrowcast_hopper CUDA src/cuda/instantiate_hopper.cpp)
  target_sources(narrowcast PRIVATE src/cuda/hopper.cpp $<TARGET_OBJECTS:narrowcast_hopper>)
else()
  target_sources(narrowcast PRIVATE src/gpu/no_hopper.cpp)
endif()

if(NARROWCAST_TESTS OR NARROWCAST_BENCH)
  add_subdirectory(support)
endif()
if(NARROWCAST_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
if(NARROWCAST_BENCH)
  add_subdirectory(bench)
endif()
if(NARROWCAST_PYTHON)
  add_subdirectory(python)
endif()
if(NOT SKBUILD)
  include(cmake/install.cmake)
endif()

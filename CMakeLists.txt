cmake_minimum_required(VERSION 3.25)
project(narrowcast VERSION 0.2.0 LANGUAGES CXX)

option(NARROWCAST_TESTS "Build the tests; needs GoogleTest" OFF)
option(NARROWCAST_SIMULATOR "Also run the tests on simulated GPUs; needs Boost.Context" OFF)
option(NARROWCAST_BENCH "Build narrowcast-bench; needs Google Benchmark" OFF)
option(NARROWCAST_PYTHON "Build the Python module; needs torch's headers" OFF)
option(NARROWCAST_SANITIZE "Build host code with ASan and UBSan" OFF)
option(NARROWCAST_RACECHECK "Build slower kernels whose barriers compute-sanitizer's racecheck can follow" OFF)
option(NARROWCAST_SAMPLE "Compile only a sample of the kernels, to check them; the library cannot run" OFF)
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
  src/api/experts.cpp
  src/api/experts_workspace.cpp
  src/api/geometry.cpp
  src/api/linear.cpp
  src/api/operand.cpp
  src/api/prepack.cpp
  src/api/quantize.cpp
  src/api/quantize_options.cpp
  src/api/routing.cpp
  src/api/scheme.cpp
  src/api/tuning.cpp
  src/cpu_ref/elementwise.cpp
  src/cpu_ref/linear.cpp
  src/cpu_ref/prepack.cpp
  src/cpu_ref/prologue.cpp
  src/cpu_ref/quantize.cpp
  src/cpu_ref/routing.cpp
  src/cpu_ref/scales.cpp
  src/gpu/backend.cpp
  src/matmul/families.cpp
  src/matmul/planner.cpp
  src/matmul/run.cpp
  src/plan/elementwise.cpp
  src/plan/experts.cpp
  src/plan/quantize.cpp
  src/plan/quantize_args.cpp
  src/plan/quantize_kernel.cpp
  src/plan/select.cpp)
narrowcast_configure(narrowcast_core)

# Each family's file adds its planner to the core, and defines narrowcast_add_<family>_kernels.
set(NC_MATMUL_FAMILIES sm90 mma general)
foreach(family IN LISTS NC_MATMUL_FAMILIES)
  include(src/matmul/${family}/family.cmake)
endforeach()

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
  narrowcast_use_runtime(narrowcast)
endif()
narrowcast_add_kernels(narrowcast "${NC_KERNEL_LANGUAGE}")

if(NARROWCAST_BENCH OR NARROWCAST_PYTHON)
  add_library(narrowcast_floor OBJECT src/gpu/floor.cpp)
  narrowcast_configure(narrowcast_floor)
  if(NOT NC_BACKEND STREQUAL "none")
    narrowcast_add_device_source(narrowcast_floor ${NC_KERNEL_LANGUAGE} src/gpu/floor_kernel.cpp)
    target_compile_definitions(narrowcast_floor PRIVATE NC_FLOOR_KERNEL)
  endif()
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

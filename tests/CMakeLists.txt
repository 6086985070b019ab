find_package(GTest REQUIRED)

# One suite, linked once with the real runtime and once with the simulator.
add_library(narrowcast_suite OBJECT
  cpp/bad_input_test.cpp
  cpp/batch_invariance_test.cpp
  cpp/experts_test.cpp
  cpp/fused_test.cpp
  cpp/fuzz_test.cpp
  cpp/fuzzer.cpp
  cpp/harness.cpp
  cpp/linear_fp8_by_4_bits_test.cpp
  cpp/linear_match_test.cpp
  cpp/linear_values_test.cpp
  cpp/linear_weights_test.cpp
  cpp/matmul_plan_test.cpp
  cpp/memory_test.cpp
  cpp/mma_test.cpp
  cpp/plan_test.cpp
  cpp/products.cpp
  cpp/random_cases.cpp
  cpp/reference_match_test.cpp
  cpp/released_api_test.cpp
  cpp/sample_test.cpp
  cpp/sm90_plan_test.cpp
  cpp/values_test.cpp)
narrowcast_configure(narrowcast_suite)
# More optimisation would cost more time compiling than it saves running. The same goes for simulated kernels.
target_compile_options(narrowcast_suite PRIVATE -O1)
target_link_libraries(narrowcast_suite PUBLIC GTest::gmock GTest::gtest_main)

add_executable(narrowcast-tests)
narrowcast_configure(narrowcast-tests)
target_link_libraries(narrowcast-tests PRIVATE narrowcast_suite narrowcast_platform)
if(NOT NC_BACKEND STREQUAL "none")
  narrowcast_add_device_source(narrowcast-tests ${NC_KERNEL_LANGUAGE} cpp/hardware_kernels.cpp)
  target_sources(narrowcast-tests PRIVATE cpp/hardware_test.cpp)
endif()
add_test(NAME suite COMMAND narrowcast-tests --gtest_brief=1)

if(NARROWCAST_SIMULATOR)
  find_package(Boost REQUIRED CONFIG COMPONENTS context)
  add_executable(narrowcast-simulator-tests
    simulator/decoder_test.cpp simulator/instructions.cpp simulator/layout_test.cpp simulator/machine.cpp
    simulator/matrix.cpp simulator/runtime.cpp simulator/self_test.cpp simulator/shared_memory.cpp)
  narrowcast_configure(narrowcast-simulator-tests)
  narrowcast_add_kernels(narrowcast-simulator-tests CXX)
  target_compile_definitions(narrowcast-simulator-tests PRIVATE NC_DEVICE_BACKEND_HEADER="tests/simulator/backend.hpp")
  target_compile_options(narrowcast-simulator-tests PRIVATE -O1)
  target_link_libraries(narrowcast-simulator-tests PRIVATE
    narrowcast_suite narrowcast_core narrowcast_support Boost::context)
  foreach(shard RANGE 4)
    add_test(NAME simulator-${shard} COMMAND narrowcast-simulator-tests --gtest_brief=1)
    set_tests_properties(simulator-${shard} PROPERTIES ENVIRONMENT "GTEST_TOTAL_SHARDS=5;GTEST_SHARD_INDEX=${shard}")
  endforeach()
endif()

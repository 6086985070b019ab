find_package(benchmark REQUIRED)

add_library(narrowcast_bench_options OBJECT command_line.cpp)
narrowcast_configure(narrowcast_bench_options)

add_executable(narrowcast-bench
  expert_workload.cpp main.cpp operand.cpp product_workload.cpp report.cpp timing.cpp workload.cpp)
narrowcast_configure(narrowcast-bench)
target_link_libraries(narrowcast-bench PRIVATE
  narrowcast_bench_options narrowcast_floor narrowcast_platform benchmark::benchmark)
install(TARGETS narrowcast-bench)

foreach(family sm90 mma)
  add_executable(narrowcast-fit-${family} ${family}/fit_costs.cpp)
  narrowcast_configure(narrowcast-fit-${family})
  target_link_libraries(narrowcast-fit-${family} PRIVATE narrowcast_bench_options narrowcast_platform)
endforeach()

if(NARROWCAST_TESTS)
  add_test(NAME bench COMMAND narrowcast-bench --ops=all --shapes=3x256,130x296)
  add_test(NAME bench-products COMMAND narrowcast-bench --ops=products --shapes=20x144x384 --plans=all)
  add_test(NAME bench-experts COMMAND narrowcast-bench --ops=experts --shapes=1x5x2x144x160,7x5x2x144x160 --plans=all)
endif()

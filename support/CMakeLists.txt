# What the tests and the benchmark need and the library does not: memory, streams and graphs.
add_library(narrowcast_support OBJECT buffer.cpp)
narrowcast_configure(narrowcast_support)

add_library(narrowcast_platform STATIC $<TARGET_OBJECTS:narrowcast_support>)
narrowcast_configure(narrowcast_platform)
target_link_libraries(narrowcast_platform PUBLIC narrowcast)
if(NC_BACKEND STREQUAL "none")
  target_sources(narrowcast_platform PRIVATE platform_none.cpp)
else()
  target_sources(narrowcast_platform PRIVATE platform_gpu.cpp)
  narrowcast_use_runtime(narrowcast_platform)
endif()

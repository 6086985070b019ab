cmake_minimum_required(VERSION 3.25)
project(example LANGUAGES CXX)

# With -DNARROWCAST_URL=... and -DNARROWCAST_TAG=..., this builds narrowcast from its repository.
if(NARROWCAST_URL)
  include(FetchContent)
  FetchContent_Declare(narrowcast GIT_REPOSITORY ${NARROWCAST_URL} GIT_TAG ${NARROWCAST_TAG})
  FetchContent_MakeAvailable(narrowcast)
else()
  find_package(narrowcast REQUIRED)
endif()

add_executable(example main.cpp)
target_link_libraries(example PRIVATE narrowcast::narrowcast)

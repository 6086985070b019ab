# How this project's targets are compiled.

set(NC_SHARES 4)

# Further arguments take the place of the build's CUDA targets.
function(narrowcast_configure target)
  set(kernel_flags ${NC_KERNEL_FLAGS} ${NC_CUDA_TARGETS})
  if(ARGN)
    set(kernel_flags ${NC_KERNEL_FLAGS} ${ARGN})
  endif()
  target_include_directories(${target} PRIVATE
    ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR})
  target_compile_features(${target} PRIVATE cxx_std_20)
  target_compile_definitions(${target} PRIVATE NC_SHARES=${NC_SHARES})
  # The contract rounds once for each operator, so nothing may be fused or reordered, whatever flags the
  # enclosing project sets. Without traps, the reference's selects vectorise.
  set(host -Wall -Wextra -Wshadow -fno-fast-math -ffp-contract=off -fno-trapping-math -fno-math-errno)
  if(NARROWCAST_WERROR)
    list(APPEND host -Werror)
    target_compile_options(${target} PRIVATE
      $<$<COMPILE_LANGUAGE:CUDA>:-Werror=all-warnings> "$<$<COMPILE_LANGUAGE:HIP>:-Wall;-Wextra;-Werror>")
  endif()
  if(NARROWCAST_SANITIZE)
    list(APPEND host -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
    target_link_options(${target} PUBLIC -fsanitize=address,undefined)
  endif()
  target_compile_options(${target} PRIVATE
    "$<$<COMPILE_LANGUAGE:CXX>:${host}>" "$<$<COMPILE_LANGUAGE:CUDA,HIP>:${kernel_flags}>")
  # The library names its runtime itself, so that a program with no GPU language can link it.
  set_target_properties(${target} PROPERTIES
    CUDA_ARCHITECTURES OFF CUDA_RUNTIME_LIBRARY None LINKER_LANGUAGE CXX)
  set_property(TARGET ${target} PROPERTY CUDA_STANDARD)
  set_property(TARGET ${target} PROPERTY HIP_STANDARD)
endfunction()

# Adds `source` to `target`, to be compiled in `language`: CUDA, HIP, or CXX for the simulator.
# Further arguments are NAME=VALUE definitions. Each use gets a unit of its own, which includes the source.
function(narrowcast_add_device_source target language source)
  get_filename_component(source ${source} ABSOLUTE)
  get_filename_component(stem ${source} NAME_WE)
  string(MAKE_C_IDENTIFIER "${stem}${ARGN}" stem)
  set(extension_CUDA cu)
  set(extension_HIP hip)
  set(extension_CXX cpp)
  set(unit ${CMAKE_CURRENT_BINARY_DIR}/${target}_units/${stem}.${extension_${language}})
  file(CONFIGURE OUTPUT ${unit} CONTENT "#include \"${source}\"  // NOLINT(bugprone-suspicious-include)\n")
  set_source_files_properties(${unit} PROPERTIES COMPILE_DEFINITIONS "${ARGN}")
  target_sources(${target} PRIVATE ${unit})
endfunction()

function(narrowcast_add_shares target language source)
  math(EXPR last "${NC_SHARES} - 1")
  foreach(share RANGE ${last})
    narrowcast_add_device_source(${target} ${language} ${PROJECT_SOURCE_DIR}/${source} NC_SHARE=${share})
  endforeach()
endfunction()

function(narrowcast_add_kernels target language)
  target_sources(${target} PRIVATE ${PROJECT_SOURCE_DIR}/src/gpu/shares.cpp)
  narrowcast_add_shares(${target} ${language} src/gpu/instantiate.cpp)
  narrowcast_add_device_source(${target} ${language} ${PROJECT_SOURCE_DIR}/src/gpu/instantiate_linear.cpp)
endfunction()

# Lets a target's host code call the CUDA or HIP runtime.
function(narrowcast_use_runtime target)
  if(NC_BACKEND STREQUAL "cuda")
    target_link_libraries(${target} PRIVATE CUDA::cudart_static)
  else()
    target_compile_definitions(${target} PRIVATE __HIP_PLATFORM_AMD__)
    target_include_directories(${target} SYSTEM PRIVATE ${NC_HIP_INCLUDE})
    target_link_libraries(${target} PRIVATE ${NC_HIP_LIBRARY})
  endif()
endfunction()

set_property(SOURCE src/cuda/runtime.cpp src/hip/runtime.cpp src/gpu/no_runtime.cpp PROPERTY
  COMPILE_DEFINITIONS NC_VERSION="${PROJECT_VERSION}" NC_ARCHITECTURES="${NC_ARCHITECTURES}")

# How this project's targets are compiled.

set(NC_UNITS 4)

# Further arguments take the place of the build's CUDA targets.
function(narrowcast_configure target)
  set(kernel_flags ${NC_KERNEL_FLAGS} ${NC_CUDA_TARGETS})
  if(ARGN)
    set(kernel_flags ${NC_KERNEL_FLAGS} ${ARGN})
  endif()
  target_include_directories(${target} PRIVATE
    ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR})
  target_compile_features(${target} PRIVATE cxx_std_20)
  target_compile_definitions(${target} PRIVATE NC_UNITS=${NC_UNITS})
  # The contract rounds once for each operator, so nothing may be fused or reordered, whatever flags the
  # enclosing project sets. Without traps, the reference's selects vectorise.
  set(host -Wall -Wextra -Wshadow -fno-fast-math -ffp-contract=off -fno-trapping-math -fno-math-errno)
  # A switch must name every format or activation, even if it has a default.
  list(APPEND host -Werror=switch-enum)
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

# Compiles `source` once for each NC_UNIT, as src/gpu/units.hpp describes. Further arguments are definitions.
function(narrowcast_add_units target language source)
  if(NARROWCAST_SAMPLE)
    list(APPEND ARGN NC_SAMPLE=1)
  endif()
  math(EXPR last "${NC_UNITS} - 1")
  foreach(unit RANGE ${last})
    narrowcast_add_device_source(${target} ${language} ${source} ${ARGN} NC_UNIT=${unit})
  endforeach()
endfunction()

# `language` is empty in a build without a GPU compiler.
function(narrowcast_add_kernels target language)
  set(gpu ${PROJECT_SOURCE_DIR}/src/gpu)
  if(language)
    set(fnuz 0)
    if(language STREQUAL "CXX" OR NC_ARCHITECTURES MATCHES "gfx942")
      set(fnuz 1)
    endif()
    target_sources(${target} PRIVATE ${gpu}/kernels.cpp)
    narrowcast_add_units(${target} ${language} ${gpu}/instantiate_quantize.cpp NC_FNUZ=${fnuz})
    narrowcast_add_device_source(${target} ${language} ${gpu}/instantiate_prepack.cpp)
    narrowcast_add_device_source(${target} ${language} ${gpu}/instantiate_experts.cpp)
  endif()
  foreach(family IN LISTS NC_MATMUL_FAMILIES)
    cmake_language(CALL narrowcast_add_${family}_kernels ${target} "${language}")
  endforeach()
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

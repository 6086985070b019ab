target_sources(narrowcast_core PRIVATE ${CMAKE_CURRENT_LIST_DIR}/family.cpp)

function(narrowcast_add_general_kernels target language)
  if(language)
    narrowcast_add_device_source(${target} ${language} ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/instantiate.cpp)
  else()
    target_sources(${target} PRIVATE ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/absent.cpp)
  endif()
endfunction()

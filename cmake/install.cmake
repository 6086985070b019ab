include(CMakePackageConfigHelpers)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/narrowcast)
install(TARGETS narrowcast EXPORT narrowcast-targets)
install(DIRECTORY include/narrowcast TYPE INCLUDE)
install(EXPORT narrowcast-targets NAMESPACE narrowcast:: DESTINATION ${package_dir})
configure_package_config_file(cmake/narrowcast-config.cmake.in narrowcast-config.cmake
  INSTALL_DESTINATION ${package_dir})
write_basic_package_version_file(narrowcast-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/narrowcast-config.cmake ${PROJECT_BINARY_DIR}/narrowcast-config-version.cmake
  DESTINATION ${package_dir})

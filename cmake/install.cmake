# Installs the library, its headers and its CMake package. A wheel holds them inside the package.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

if(SKBUILD)
  set(libraries shardwise)
  set(headers shardwise/include)
  set(package shardwise/cmake)
else()
  set(libraries ${CMAKE_INSTALL_LIBDIR})
  set(headers ${CMAKE_INSTALL_INCLUDEDIR})
  set(package ${CMAKE_INSTALL_LIBDIR}/cmake/shardwise)
endif()

install(TARGETS shardwise EXPORT shardwise LIBRARY DESTINATION ${libraries}
  INCLUDES DESTINATION ${headers})
if(TARGET shardwise_mpi)
  install(TARGETS shardwise_mpi LIBRARY DESTINATION ${libraries})
endif()
install(DIRECTORY include/shardwise DESTINATION ${headers})
install(EXPORT shardwise NAMESPACE shardwise:: FILE shardwiseConfig.cmake DESTINATION ${package})
write_basic_package_version_file(shardwiseConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/shardwiseConfigVersion.cmake DESTINATION ${package})

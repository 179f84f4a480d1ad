# What `cmake --install` adds to the command: the library, its header, and two ways to find them.
# Nothing installed names the prefix, so the tree can be moved.
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

# A cluster's MPI is seldom where the dynamic linker looks.
set_target_properties(shardline shardline_library PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)

install(TARGETS shardline_library EXPORT shardline INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(FILES ${PROJECT_SOURCE_DIR}/include/shardline.h TYPE INCLUDE)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/shardline)
set(version_file ${PROJECT_BINARY_DIR}/shardline-config-version.cmake)
write_basic_package_version_file(${version_file} COMPATIBILITY SameMajorVersion)
install(EXPORT shardline NAMESPACE shardline:: FILE shardline-config.cmake
        DESTINATION ${package_folder})
install(FILES ${version_file} DESTINATION ${package_folder})

file(RELATIVE_PATH include_from_library
     ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(${CMAKE_CURRENT_LIST_DIR}/shardline.pc.in shardline.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/shardline.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

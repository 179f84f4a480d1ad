# libshardline.so, which exports the names in src/api/exports.txt and no others.
set(exports_file ${PROJECT_SOURCE_DIR}/src/api/exports.txt)
set(version_script ${PROJECT_BINARY_DIR}/exports.map)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${exports_file})
file(STRINGS ${exports_file} exports) # a list, and so joined with semicolons
file(CONFIGURE OUTPUT ${version_script} CONTENT "{ global: ${exports}; local: *; };\n")

file(GLOB library_sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/api/*.c)
add_library(shardline_library SHARED ${library_sources})
target_include_directories(shardline_library PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_libraries(shardline_library PRIVATE shardline_core)
# It is never unloaded, since OpenMP's threads and a handler at exit outlive every trainer.
target_link_options(shardline_library PRIVATE
                    LINKER:--version-script=${version_script} LINKER:-z,nodelete)
# With a RUNPATH, a host's RPATH would apply to our libraries' needs but not to ours. In conda's
# Python that pairs its libssl with the system's libcrypto, which fails to load.
target_link_options(shardline_library PRIVATE LINKER:--disable-new-dtags)
set_target_properties(shardline_library PROPERTIES
                      OUTPUT_NAME shardline EXPORT_NAME shardline
                      VERSION ${PROJECT_VERSION} SOVERSION 0 LINK_DEPENDS ${version_script})

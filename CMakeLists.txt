cmake_minimum_required(VERSION 3.22)
project(shardline VERSION 0.1.0 LANGUAGES C
        DESCRIPTION "Trains language models, sharded over processes")

option(SHARDLINE_TESTS "Build the C tests" OFF)
option(SHARDLINE_CUDA "Build the CUDA module if nvcc is found" ON)
option(SHARDLINE_WERROR "Treat warnings as errors" OFF)
option(SHARDLINE_FUZZERS "Build the fuzzers with the tests (needs clang and its sanitizers)" OFF)
option(SHARDLINE_PORTABLE "Find mpiexec and TLS certificates at run time (for scripts/wheel)" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_STANDARD_REQUIRED ON)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

# Contraction is off so that a result never depends on which loop the compiler chose to fuse.
add_compile_options(-Wall -Wextra -Wconversion -Wshadow -Wstrict-prototypes -Wmissing-prototypes
                    -Wvla -ffp-contract=off $<$<BOOL:${SHARDLINE_WERROR}>:-Werror>)
add_compile_definitions(_GNU_SOURCE _FILE_OFFSET_BITS=64)

find_package(PkgConfig REQUIRED)
find_package(Threads REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS C)
find_package(MPI REQUIRED COMPONENTS C)
if(SHARDLINE_PORTABLE)
  add_compile_definitions(SHARDLINE_PORTABLE)
else()
  add_compile_definitions(SHARDLINE_MPIEXEC="${MPIEXEC_EXECUTABLE}")
endif()
pkg_check_modules(LIBRARIES REQUIRED IMPORTED_TARGET
                  jansson>=2.13 libcurl>=7.62 libcrypto>=1.1.1 libpcre2-8>=10.30 libutf8proc>=2.4
                  libxxhash>=0.8 libzstd>=1.4 yaml-0.1>=0.2.1 zlib>=1.2.11)
find_path(RANDOM123_INCLUDE Random123/philox.h REQUIRED)

file(GLOB_RECURSE core_sources RELATIVE ${PROJECT_SOURCE_DIR} CONFIGURE_DEPENDS src/*.c)
list(FILTER core_sources EXCLUDE REGEX "^src/(api|cli|device/cpu|device/cuda)/")
add_library(shardline_core STATIC ${core_sources})
target_include_directories(shardline_core PUBLIC src)
target_include_directories(shardline_core SYSTEM PUBLIC ${RANDOM123_INCLUDE})
target_compile_definitions(shardline_core PUBLIC SHARDLINE_VERSION="${PROJECT_VERSION}")
target_link_libraries(shardline_core
                      PUBLIC PkgConfig::LIBRARIES MPI::MPI_C OpenMP::OpenMP_C Threads::Threads m)
add_subdirectory(src/device/cpu)
add_subdirectory(src/device/cuda)

add_executable(bench_kernels EXCLUDE_FROM_ALL bench/kernels.c)
target_link_libraries(bench_kernels PRIVATE shardline_core)

add_executable(bench_peak EXCLUDE_FROM_ALL bench/peak.c)
target_compile_options(bench_peak PRIVATE -march=native)
target_link_libraries(bench_peak PRIVATE shardline_core)

file(GLOB_RECURSE command_sources CONFIGURE_DEPENDS src/cli/*.c)
list(FILTER command_sources EXCLUDE REGEX "/main\\.c$")
add_library(shardline_cli STATIC ${command_sources})
target_link_libraries(shardline_cli PUBLIC shardline_core)
add_executable(shardline src/cli/main.c)
target_link_libraries(shardline PRIVATE shardline_cli)
install(TARGETS shardline DESTINATION bin)
include(cmake/man_page.cmake)

include(cmake/library.cmake)
if(NOT SKBUILD)
  include(cmake/install.cmake)
  include(cmake/package.cmake)
endif()
add_subdirectory(python)

if(SHARDLINE_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()

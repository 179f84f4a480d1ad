# The CUDA device: two files in the program, and the rest in a module that it loads at run time.
set(program_sources ${CMAKE_CURRENT_SOURCE_DIR}/loader.c ${CMAKE_CURRENT_SOURCE_DIR}/target.c)
target_sources(shardline_core PRIVATE ${program_sources})
target_link_libraries(shardline_core PUBLIC ${CMAKE_DL_LIBS})

add_custom_target(gpu_modules) # all that a GPU needs beside the program; nothing without nvcc

find_program(NVCC nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda PATH_SUFFIXES bin)
if(NVCC)
  file(REAL_PATH ${NVCC} toolkit)
  cmake_path(GET toolkit PARENT_PATH toolkit)
  cmake_path(GET toolkit PARENT_PATH toolkit)
endif()
set(toolkit_folders ${toolkit} ${toolkit}/targets/${CMAKE_SYSTEM_PROCESSOR}-linux)
find_path(CUDA_INCLUDE cublasLt.h HINTS ${toolkit_folders} PATH_SUFFIXES include)
find_path(NCCL_INCLUDE nccl.h HINTS ENV NCCL_HOME ${toolkit_folders} PATH_SUFFIXES include)
if(NOT CUDA_INCLUDE)
  message(STATUS "The CUDA toolkit was not found, so there will be no CUDA module")
  return()
endif()

# The module's host code needs only the toolkit's headers. The tests link it to a stand-in.
file(GLOB host_sources CONFIGURE_DEPENDS *.c)
list(REMOVE_ITEM host_sources ${program_sources})
list(APPEND host_sources ../../base/error.c ../../base/floats.c ../../base/pool.c
     ../../base/progress.c ../../base/text.c ../../graph/op.c ../ops/matmul.c
     ../ops/orthogonalise.c ../ops/quantized.c)
add_library(cuda_host OBJECT EXCLUDE_FROM_ALL ${host_sources})
target_include_directories(cuda_host PUBLIC ${PROJECT_SOURCE_DIR}/src)
target_include_directories(cuda_host SYSTEM PUBLIC ${CUDA_INCLUDE} ${RANDOM123_INCLUDE})
target_compile_definitions(cuda_host PRIVATE SHARDLINE_VERSION="${PROJECT_VERSION}")
target_link_libraries(cuda_host PUBLIC Threads::Threads ${CMAKE_DL_LIBS} m utf8proc)
if(NCCL_INCLUDE)
  target_include_directories(cuda_host SYSTEM PUBLIC ${NCCL_INCLUDE})
  target_compile_definitions(cuda_host PRIVATE SHARDLINE_NCCL)
else()
  message(STATUS "nccl.h was not found, so GPUs will communicate through MPI")
endif()

if(NOT SHARDLINE_CUDA OR NOT NVCC)
  return()
endif()
set(SHARDLINE_CUDA_ARCHITECTURES "" CACHE STRING
    "Compute capabilities to compile for, such as 90;100; by default 80 and 90")
include(${PROJECT_SOURCE_DIR}/cmake/cuda_architectures.cmake)
cuda_architecture_flags(architecture_flags ${NVCC} "${SHARDLINE_CUDA_ARCHITECTURES}")
if(NOT architecture_flags)
  message(WARNING "${NVCC} compiles for neither sm_80 nor sm_90, so there will be no CUDA module; "
                  "put a newer nvcc on the PATH, or set SHARDLINE_CUDA_ARCHITECTURES")
  return()
endif()
find_library(CUDART_LIBRARY cudart_static HINTS ${toolkit_folders} PATH_SUFFIXES lib64 lib REQUIRED)
find_library(CUBLASLT_LIBRARY cublasLt HINTS ${toolkit_folders} PATH_SUFFIXES lib64 lib REQUIRED)

# nvcc is called directly, as CMake's own support for it lags behind new toolkits.
set(nvcc_flags -std=c++17 -O3 -lineinfo -Xcompiler=-fPIC,-fvisibility=hidden,-Wall,-Wextra
    ${architecture_flags} -Xptxas=--warn-on-spills -I${PROJECT_SOURCE_DIR}/src)
if(NOT RANDOM123_INCLUDE IN_LIST CMAKE_C_IMPLICIT_INCLUDE_DIRECTORIES)
  list(APPEND nvcc_flags -isystem ${RANDOM123_INCLUDE})
endif()
if(SHARDLINE_WERROR)
  list(APPEND nvcc_flags --Werror=all-warnings)
endif()
file(GLOB kernel_sources CONFIGURE_DEPENDS kernels/*.cu)
foreach(source ${kernel_sources})
  cmake_path(GET source FILENAME name)
  set(object ${CMAKE_CURRENT_BINARY_DIR}/${name}.o)
  add_custom_command(OUTPUT ${object} DEPENDS ${source} DEPFILE ${object}.d VERBATIM
                     COMMAND ${NVCC} ${nvcc_flags} -MD -MF ${object}.d -c ${source} -o ${object}
                     COMMENT "Building CUDA object ${name}.o")
  list(APPEND kernel_objects ${object})
endforeach()

# NCCL is looked for beside the module, then beside cuBLASLt or its own header, then as usual.
cmake_path(GET CUBLASLT_LIBRARY PARENT_PATH library_folders)
if(NCCL_INCLUDE AND EXISTS ${NCCL_INCLUDE}/../lib/libnccl.so.2)
  list(APPEND library_folders ${NCCL_INCLUDE}/../lib)
endif()
add_library(shardline_cuda MODULE ${kernel_objects})
target_link_libraries(shardline_cuda
                      PRIVATE cuda_host ${CUBLASLT_LIBRARY} ${CUDART_LIBRARY} stdc++ rt)
target_link_options(shardline_cuda PRIVATE LINKER:--no-undefined,--exclude-libs,ALL)
set_target_properties(shardline_cuda PROPERTIES
                      LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}
                      BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH "$ORIGIN;${library_folders}")
add_dependencies(gpu_modules shardline_cuda)
install(TARGETS shardline_cuda DESTINATION lib/shardline OPTIONAL)

add_subdirectory(cudnn)

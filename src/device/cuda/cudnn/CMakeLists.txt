# The cuDNN module, built where cuDNN 9 and the headers of its frontend are found. NVIDIA ships the
# headers in the nvidia-cudnn-frontend wheel; name their folder with CUDNN_FRONTEND_INCLUDE.
find_path(CUDNN_INCLUDE cudnn_graph.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
find_library(CUDNN_LIBRARY NAMES cudnn libcudnn.so.9 HINTS ${CUDAToolkit_LIBRARY_DIR})
find_path(CUDNN_FRONTEND_INCLUDE cudnn_frontend.h
          HINTS ${PROJECT_SOURCE_DIR}/.cudnn-frontend/include ${CUDAToolkit_INCLUDE_DIRS})
if(NOT CUDNN_INCLUDE OR NOT CUDNN_LIBRARY OR NOT CUDNN_FRONTEND_INCLUDE)
  message(STATUS "No cuDNN 9, or no cudnn_frontend.h: attention on GPUs will be tiled")
  return()
endif()

add_library(shardline-cudnn MODULE attention.cpp ${PROJECT_SOURCE_DIR}/src/base/error.c)
set_target_properties(shardline-cudnn PROPERTIES CXX_STANDARD 17 CXX_VISIBILITY_PRESET hidden
                                                 LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
target_compile_definitions(shardline-cudnn PRIVATE CUDNN_FRONTEND_SKIP_JSON_LIB)
# Optimizing the frontend's templates takes minutes, and they only describe work.
target_compile_options(shardline-cudnn PRIVATE -O1 -g0)
target_include_directories(shardline-cudnn PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_include_directories(shardline-cudnn SYSTEM PRIVATE ${CUDNN_INCLUDE} ${CUDNN_FRONTEND_INCLUDE})
target_link_libraries(shardline-cudnn PRIVATE ${CUDNN_LIBRARY} CUDA::cudart_static)
target_link_options(shardline-cudnn PRIVATE LINKER:--no-undefined)

# The cuDNN module, built where cuDNN 9 and the headers of its frontend are found. NVIDIA ships the
# headers in the nvidia-cudnn-frontend wheel, which scripts/setup.sh unpacks in .cudnn-frontend.
set(cudnn_folders ENV CUDNN_PATH ${toolkit_folders})
find_path(CUDNN_INCLUDE cudnn_graph.h HINTS ${cudnn_folders} PATH_SUFFIXES include)
find_library(CUDNN_LIBRARY NAMES cudnn libcudnn.so.9 HINTS ${cudnn_folders} PATH_SUFFIXES lib64 lib)
find_path(CUDNN_FRONTEND_INCLUDE cudnn_frontend.h
          HINTS ${PROJECT_SOURCE_DIR}/.cudnn-frontend ${cudnn_folders} PATH_SUFFIXES include)
if(NOT CUDNN_INCLUDE OR NOT CUDNN_LIBRARY OR NOT CUDNN_FRONTEND_INCLUDE)
  message(STATUS "cuDNN 9 or cudnn_frontend.h was not found, so GPUs will use tiled attention")
  return()
endif()

enable_language(CXX)
get_directory_property(options COMPILE_OPTIONS)
list(FILTER options EXCLUDE REGEX "-prototypes$")
set_directory_properties(PROPERTIES COMPILE_OPTIONS "${options}")

add_library(shardline_cudnn MODULE attention.cpp ../../../base/error.c ../../../base/text.c)
target_compile_definitions(shardline_cudnn PRIVATE CUDNN_FRONTEND_SKIP_JSON_LIB)
# Optimizing the frontend's templates is slow, and they only describe work.
target_compile_options(shardline_cudnn PRIVATE -O0 -g0)
target_include_directories(shardline_cudnn PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_include_directories(shardline_cudnn SYSTEM
                           PRIVATE ${CUDA_INCLUDE} ${CUDNN_INCLUDE} ${CUDNN_FRONTEND_INCLUDE})
target_link_libraries(shardline_cudnn PRIVATE ${CUDNN_LIBRARY} ${CUDART_LIBRARY} Threads::Threads
                                              ${CMAKE_DL_LIBS} rt utf8proc)
target_link_options(shardline_cudnn PRIVATE LINKER:--no-undefined,--exclude-libs,ALL)
cmake_path(GET CUDNN_LIBRARY PARENT_PATH cudnn_folder)
set_target_properties(shardline_cudnn PROPERTIES
                      CXX_STANDARD 17 CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON
                      LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}
                      BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH "$ORIGIN;${cudnn_folder}")
add_dependencies(gpu_modules shardline_cudnn)
install(TARGETS shardline_cudnn DESTINATION lib/shardline OPTIONAL)

# The cuDNN module's own objects on the real cuDNN, which builds graphs for a GPU that is described
# to it. Nothing here can run them.
if(NOT TARGET shardline_cudnn)
  set(obstacle "the cuDNN module was not built")
else()
  cmake_path(GET CUDART_LIBRARY PARENT_PATH toolkit_libraries)
  find_library(CUDA_DRIVER_STUB cuda PATHS ${toolkit_libraries}/stubs NO_DEFAULT_PATH)
  find_library(NVRTC_LIBRARY nvrtc HINTS ${toolkit_libraries})
  file(STRINGS ${CUDNN_INCLUDE}/cudnn_graph.h takes_descriptions REGEX CUDNN_ATTR_ENGINEHEUR_DEVICEPROP)
  if(NOT CUDA_DRIVER_STUB OR NOT NVRTC_LIBRARY OR NOT takes_descriptions)
    set(obstacle "it needs cuDNN 9.8, NVRTC and the toolkit's stub of the driver")
  endif()
endif()
if(obstacle)
  skip_cuda_test(cudnn_graphs "${obstacle}")
  return()
endif()

# cuDNN wants to find all of the driver's functions. A linker script gives those that driver.c lacks.
execute_process(COMMAND ${CMAKE_NM} --dynamic --defined-only ${CUDA_DRIVER_STUB}
                OUTPUT_VARIABLE symbols COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL " cu[A-Za-z0-9_]+" functions "${symbols}")
list(FILTER functions EXCLUDE REGEX "^ cuLibrary(LoadData|GetKernel|Unload)$")
list(JOIN functions " = refuse;\n" script)
file(CONFIGURE OUTPUT driver.ld CONTENT "${script} = refuse;\n")
add_library(absent_driver SHARED driver.c)
set_target_properties(absent_driver PROPERTIES OUTPUT_NAME cuda SOVERSION 1
                                               C_VISIBILITY_PRESET default)
target_include_directories(absent_driver SYSTEM PRIVATE ${CUDA_INCLUDE})
target_link_libraries(absent_driver PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/driver.ld)

# cuDNN opens the driver and NVRTC by name, and so gets those that this library has loaded.
add_library(described_cudnn SHARED described_gpu.c $<TARGET_OBJECTS:shardline_cudnn>)
set_target_properties(described_cudnn PROPERTIES LINKER_LANGUAGE CXX)
target_include_directories(described_cudnn SYSTEM PRIVATE ${CUDA_INCLUDE} ${CUDNN_INCLUDE})
target_link_libraries(described_cudnn PRIVATE absent_driver ${NVRTC_LIBRARY}
                      $<TARGET_PROPERTY:shardline_cudnn,LINK_LIBRARIES>)
set(answered cudaGetDevice cudaGetDeviceProperties cudaGetDeviceProperties_v2 cudnnCreate
    cudnnDestroy cudnnBackendCreateDescriptor)
list(TRANSFORM answered PREPEND LINKER:--wrap=)
target_link_options(described_cudnn PRIVATE ${answered}
                    LINKER:--no-as-needed,--disable-new-dtags,--no-undefined,--exclude-libs,ALL)

set(deciders context.c fused_attention.c fused_buckets.c fused_pieces.c)
list(TRANSFORM deciders PREPEND ${PROJECT_SOURCE_DIR}/src/device/cuda/)
add_executable(test_cudnn_graphs test_cudnn_graphs.c ${deciders})
target_link_libraries(test_cudnn_graphs PRIVATE described_cudnn cuda_harness test_support)
add_cuda_test(cudnn_graphs 1 test_cudnn_graphs)

# The CUDA module's own sources, built for the host harness, and the tests that run on them.
add_custom_target(cuda_tests) # what `./test cuda` builds
add_dependencies(cuda_tests shardline)

function(skip_cuda_test name obstacle)
  add_test(NAME cuda_${name} COMMAND ${CMAKE_COMMAND} -E echo "Skipped: ${obstacle}")
  set_tests_properties(cuda_${name} PROPERTIES LABELS cuda SKIP_REGULAR_EXPRESSION Skipped)
  message(STATUS "cuda_${name} will be skipped: ${obstacle}")
endfunction()

if(NOT TARGET cuda_host OR NOT NCCL_INCLUDE)
  set(obstacle "the headers of CUDA and NCCL were not found")
elseif(CMAKE_C_FLAGS MATCHES "-fsanitize=address")
  set(obstacle "AddressSanitizer cannot follow the harness's fibres")
endif()
if(obstacle)
  skip_cuda_test(harness "${obstacle}")
  return()
endif()

enable_language(CXX)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
get_directory_property(options COMPILE_OPTIONS)
list(TRANSFORM options REPLACE "^-W.*-prototypes$" "$<$<COMPILE_LANGUAGE:C>:\\0>")
set_directory_properties(PROPERTIES COMPILE_OPTIONS "${options}")

# It has NCCL's name, so that the module finds NCCL already loaded. An old-style run path keeps
# LD_LIBRARY_PATH from putting the real one in its place.
file(GLOB harness_sources CONFIGURE_DEPENDS harness/*.c)
add_library(cuda_harness SHARED ${harness_sources} ${PROJECT_SOURCE_DIR}/src/base/floats.c)
set_target_properties(cuda_harness PROPERTIES OUTPUT_NAME nccl SOVERSION 2
                                              C_VISIBILITY_PRESET default)
target_include_directories(cuda_harness BEFORE PUBLIC shadow harness ${PROJECT_SOURCE_DIR}/src)
target_include_directories(cuda_harness SYSTEM PUBLIC ${CUDA_INCLUDE} ${NCCL_INCLUDE})
target_compile_options(cuda_harness PRIVATE -fopenmp-simd -fno-semantic-interposition)
target_link_libraries(cuda_harness PRIVATE m)
target_link_options(cuda_harness INTERFACE LINKER:--disable-new-dtags)

file(GLOB kernel_sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/device/cuda/kernels/*.cu)
set(kernel_options -O2 -fno-strict-aliasing -fsanitize=alignment -fno-sanitize-recover=alignment
                   -Wno-unknown-pragmas -Wno-conversion -Wno-pass-failed)
set_source_files_properties(${kernel_sources} test_harness.cu
                            PROPERTIES LANGUAGE CXX COMPILE_OPTIONS "${kernel_options}")
add_library(cuda_kernels OBJECT ${kernel_sources})
target_include_directories(cuda_kernels SYSTEM PRIVATE ${RANDOM123_INCLUDE})
target_link_libraries(cuda_kernels PUBLIC cuda_harness)

add_library(cuda_stand_in MODULE)
target_link_libraries(cuda_stand_in PRIVATE cuda_kernels cuda_host)
target_link_options(cuda_stand_in PRIVATE LINKER:--no-undefined)

add_library(stand_in_cudnn MODULE stand_in_cudnn.c stand_in_kernel.c)
set_target_properties(stand_in_cudnn PROPERTIES OUTPUT_NAME shardline_cudnn)
target_link_libraries(stand_in_cudnn PRIVATE cuda_harness test_support)
target_link_options(stand_in_cudnn PRIVATE LINKER:--no-undefined)
add_dependencies(cuda_stand_in stand_in_cudnn)

function(add_cuda_test name gpus program)
  add_dependencies(cuda_tests ${program} cuda_stand_in)
  add_test(NAME cuda_${name} COMMAND ${program} ${ARGN})
  set(environment SHARDLINE_CUDA_MODULE=$<TARGET_FILE:cuda_stand_in> SHARDLINE_TEST_DEVICE=cuda
                  HARNESS_GPUS=${gpus})
  set_tests_properties(cuda_${name} PROPERTIES LABELS cuda ENVIRONMENT "${environment}")
endfunction()

add_executable(test_harness test_harness.cu)
target_link_libraries(test_harness PRIVATE cuda_harness test_support)
target_compile_options(test_harness PRIVATE -Wno-missing-field-initializers)
add_cuda_test(harness 2 test_harness)

# Each test_*.c calls the module's code directly.
file(GLOB programs CONFIGURE_DEPENDS test_*.c)
foreach(source ${programs})
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE cuda_kernels cuda_host test_support)
  add_cuda_test(${name} 1 ${name})
endforeach()

target_sources(test_fused_attention PRIVATE stand_in_kernel.c)
target_sources(test_fused_buckets PRIVATE stand_in_kernel.c)
target_link_options(test_head_loss PRIVATE LINKER:--wrap=cuda_multiply)

add_subdirectory(cudnn)

foreach(name ops experts convolution delta_rule delta_rule_blocks)
  add_cuda_test(${name} 1 test_${name})
endforeach()
add_cuda_test(optimizer_kernels 1 test_optimizer_kernels)

add_executable(nccl_alone nccl_alone.c) # bench/gpu-check runs it on the real library
target_link_libraries(nccl_alone PRIVATE test_support)
add_cuda_test(nccl_alone 1 nccl_alone)

add_executable(train_on_gpus train_on_gpus.c ${launch_sources})
target_link_libraries(train_on_gpus PRIVATE cuda_harness test_support)
add_dependencies(train_on_gpus cuda_stand_in)
add_cuda_test(models_on_one_rank 1 train_on_gpus 1 models)
add_cuda_test(dag_on_one_rank 1 train_on_gpus 1 dag)
foreach(check models order sharding missing_wait failure)
  add_cuda_test(${check}_over_nccl 2 train_on_gpus 2 ${check})
endforeach()
foreach(check models order sharding)
  add_cuda_test(${check}_through_the_host 1 train_on_gpus 2 ${check})
endforeach()
add_cuda_test(muon_on_one_rank 1 train_on_gpus 1 muon)
add_cuda_test(muon_over_nccl 3 train_on_gpus 3 muon)
add_cuda_test(muon_through_the_host 1 train_on_gpus 2 muon)
add_cuda_test(groups_over_nccl 4 train_on_gpus 4 sharding)
add_cuda_test(groups_through_the_host 2 train_on_gpus 4 sharding)
set_property(TEST cuda_harness cuda_failure_over_nccl
             APPEND PROPERTY ENVIRONMENT HARNESS_FOLDER=${CMAKE_CURRENT_BINARY_DIR})

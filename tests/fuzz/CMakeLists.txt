# Each fuzz_*.c is one libFuzzer program, which tests/fuzz/run runs.

# Only the layers that parse report their coverage, which would slow the others for nothing.
file(GLOB parsers CONFIGURE_DEPENDS ../../src/base/*.c ../../src/data/*.c ../../src/format/*.c
     ../../src/graph/*.c ../../src/model/*.c ../../src/train/*.c)
set_source_files_properties(${parsers} TARGET_DIRECTORY shardline_core
                            PROPERTIES COMPILE_OPTIONS -fsanitize=fuzzer-no-link)

add_library(fuzzing OBJECT fuzzing.c mutator.c)
target_link_libraries(fuzzing PUBLIC shardline_core)

add_custom_target(fuzzers)
file(GLOB fuzzers CONFIGURE_DEPENDS fuzz_*.c)
foreach(source ${fuzzers})
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE fuzzing)
  target_link_options(${name} PRIVATE -fsanitize=fuzzer)
  add_dependencies(fuzzers ${name})
endforeach()

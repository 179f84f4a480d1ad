# Each fuzz_*.c is one libFuzzer program, which tests/fuzz/run runs.

# Only the layers that parse report their coverage, which would slow the others for nothing.
set(layers base checkpoint data format graph model options tokenizer)
list(TRANSFORM layers REPLACE .+ ${PROJECT_SOURCE_DIR}/src/\\0/*.c)
file(GLOB_RECURSE parsers CONFIGURE_DEPENDS ${layers})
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

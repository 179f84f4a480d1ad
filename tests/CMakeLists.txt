# Each test_*.c in a folder that mirrors one of src/ is one cmocka program. Each tools/*.c is a
# program that the Python tests call. Both may use the code in support/.
pkg_check_modules(CMOCKA REQUIRED IMPORTED_TARGET cmocka)

file(GLOB support_sources CONFIGURE_DEPENDS support/*.c)
add_library(test_support STATIC ${support_sources})
target_include_directories(test_support PUBLIC .)
target_link_libraries(test_support PUBLIC shardline_cli PkgConfig::CMOCKA)

file(GLOB programs CONFIGURE_DEPENDS */test_*.c tools/*.c)
list(FILTER programs EXCLUDE REGEX "/tests/(api|cuda)/[^/]*$") # which have rules of their own
foreach(source ${programs})
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE test_support)
  if(name MATCHES "^test_")
    add_test(NAME ${name} COMMAND ${name})
  endif()
endforeach()

function(add_test_on_ranks name ranks)
  add_test(NAME ${name}_on_${ranks}_ranks COMMAND ${name} ${ranks} ${ARGN})
  if(ranks GREATER 1)
    # MPI leaks from plug-ins that are unloaded before a suppression could name them.
    set_tests_properties(${name}_on_${ranks}_ranks
                         PROPERTIES ENVIRONMENT ASAN_OPTIONS=detect_leaks=0)
  endif()
endfunction()

foreach(ranks 1 2 3 4 6)
  add_test_on_ranks(collectives ${ranks})
endforeach()
foreach(ranks 1 2 3 4)
  add_test_on_ranks(random_plans ${ranks} 26)
endforeach()

add_subdirectory(api)
add_subdirectory(cuda)
add_subdirectory(faults)
if(SHARDLINE_FUZZERS)
  add_subdirectory(fuzz)
endif()

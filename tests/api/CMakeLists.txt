# Tests of the shared library, which they use as any other program would.
add_library(api_fixture OBJECT fixture.c)
target_link_libraries(api_fixture PUBLIC shardline_library test_support)
foreach(name test_api test_api_fork test_api_generate test_api_losses test_api_ranks
        test_api_signals test_api_sockets)
  add_executable(${name} ${name}.c)
  target_link_libraries(${name} PRIVATE api_fixture)
endforeach()
foreach(name test_api test_api_fork test_api_generate test_api_losses test_api_signals test_api_sockets)
  add_test(NAME ${name} COMMAND ${name})
  set_tests_properties(${name} PROPERTIES ENVIRONMENT OMP_WAIT_POLICY=passive)
endforeach()

# Open MPI's permission for root and for few cores, which the command gives by flags.
set(mpi_settings OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
    OMPI_MCA_rmaps_base_oversubscribe=1 PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe)
foreach(starter library host)
  add_test(NAME test_api_where_the_${starter}_starts_mpi
           COMMAND ${MPIEXEC_EXECUTABLE} -n 3 $<TARGET_FILE:test_api_ranks> ${starter})
  # MPI leaks from plug-ins that are unloaded before a suppression could name them.
  set_tests_properties(test_api_where_the_${starter}_starts_mpi PROPERTIES
                       TIMEOUT 300 ENVIRONMENT "${mpi_settings};ASAN_OPTIONS=detect_leaks=0")
endforeach()

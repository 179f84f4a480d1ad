# The library that tests/harness/faults.py preloads. See faults.h.
add_library(faults MODULE allocations.c faults.c files.c)
target_link_libraries(faults PRIVATE Threads::Threads ${CMAKE_DL_LIBS})

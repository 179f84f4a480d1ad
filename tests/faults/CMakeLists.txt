# The library that tests/harness/faults.py preloads. See faults.h. It is of no use under ASan, which
# has an allocator of its own, but is built there too so that clang and its linter see it.
add_library(faults MODULE allocations.c faults.c files.c)
target_link_libraries(faults PRIVATE Threads::Threads ${CMAKE_DL_LIBS})

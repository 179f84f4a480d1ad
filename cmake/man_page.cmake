# The man page, which the command prints from its table of options.

# A wheel has no place for it, and a cross-compiled command runs only under an emulator.
if(SKBUILD OR (CMAKE_CROSSCOMPILING AND NOT CMAKE_CROSSCOMPILING_EMULATOR))
  return()
endif()

include(GNUInstallDirs)
set(man_page ${PROJECT_BINARY_DIR}/shardline.1)
add_custom_command(OUTPUT ${man_page}
                   COMMAND shardline help --man > ${man_page}.new
                   COMMAND ${CMAKE_COMMAND} -E rename ${man_page}.new ${man_page}
                   DEPENDS shardline VERBATIM)
add_custom_target(man_page ALL DEPENDS ${man_page})
install(FILES ${man_page} DESTINATION ${CMAKE_INSTALL_MANDIR}/man1)

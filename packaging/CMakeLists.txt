# What cmake --install and the Debian package hold. The CUDA module installs itself, and muond
# finds it at ../lib/muond, so a prefix may be moved.
include(GNUInstallDirs)
set(source ${PROJECT_SOURCE_DIR})

# A site's own MPI is then found without LD_LIBRARY_PATH.
set_target_properties(muond muonctl PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
install(TARGETS muond muonctl DESTINATION bin)

set(units ${source}/systemd)
install(FILES ${units}/muond.service ${units}/muond@.service DESTINATION lib/systemd/system)
install(FILES ${units}/muond.sysusers DESTINATION lib/sysusers.d RENAME muond.conf)
install(FILES ${units}/muond.json ${source}/proto/protocol.schema.json DESTINATION share/muond)
install(FILES ${units}/muond.json DESTINATION /etc/muond COMPONENT debian EXCLUDE_FROM_ALL)

install(FILES ${source}/README.md TYPE DOC)
install(DIRECTORY ${source}/docs ${source}/examples TYPE DOC)
# The manual links to these.
install(FILES ${source}/clients/python/README.md DESTINATION ${CMAKE_INSTALL_DOCDIR}/clients/python)
install(FILES ${source}/proto/protocol.schema.json DESTINATION ${CMAKE_INSTALL_DOCDIR}/proto)
foreach(program muond muonctl)
  install(FILES completion/muond.bash DESTINATION share/bash-completion/completions RENAME ${program})
endforeach()
install(FILES completion/muond.zsh DESTINATION share/zsh/site-functions RENAME _muond)

# These references are written by the programs themselves.
if(NOT CMAKE_CROSSCOMPILING)
  set(made ${CMAKE_CURRENT_BINARY_DIR})
  set(pages muond.8 muonctl.1 muond.json.5)
  foreach(page ${pages})
    add_custom_command(OUTPUT ${page} DEPENDS muond muonctl man/fill man/${page}.in VERBATIM
      COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/man/fill ${CMAKE_RUNTIME_OUTPUT_DIRECTORY} ${PROJECT_VERSION}
              < ${CMAKE_CURRENT_SOURCE_DIR}/man/${page}.in > ${page})
    string(REGEX MATCH ".$" section ${page})
    install(FILES ${made}/${page} DESTINATION ${CMAKE_INSTALL_MANDIR}/man${section})
  endforeach()
  add_custom_command(OUTPUT config.schema.json DEPENDS muond COMMAND muond --schema > config.schema.json)
  install(FILES ${made}/config.schema.json DESTINATION share/muond)
  add_custom_target(references ALL DEPENDS ${pages} config.schema.json)
endif()

add_subdirectory(bundle)

set(debian ${CMAKE_CURRENT_SOURCE_DIR}/debian)
set(CPACK_GENERATOR DEB)
set(CPACK_SOURCE_GENERATOR "")
set(CPACK_VERBATIM_VARIABLES ON)
set(CPACK_STRIP_FILES ON)
set(CPACK_PACKAGE_CONTACT "The muond project")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "daemon that trains language models with sharded Muon")
set(CPACK_PACKAGE_DESCRIPTION "A run can be paused, preempted or killed, and come back on another number of
nodes: it ends on the same bits as a run that never stopped.")
set(CPACK_INSTALL_CMAKE_PROJECTS ${PROJECT_BINARY_DIR} muond ALL / ${PROJECT_BINARY_DIR} muond debian /)
set(CPACK_INSTALL_DEFAULT_DIRECTORY_PERMISSIONS
  OWNER_READ OWNER_WRITE OWNER_EXECUTE GROUP_READ GROUP_EXECUTE WORLD_READ WORLD_EXECUTE)
set(CPACK_PRE_BUILD_SCRIPTS ${debian}/finish.cmake)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_DEPENDS "openmpi-bin, systemd | systemd-standalone-sysusers")
set(CPACK_DEBIAN_PACKAGE_RECOMMENDS ca-certificates) # for buckets
set(CPACK_DEBIAN_PACKAGE_SUGGESTS "libdnnl3 | libdnnl2") # for bf16 on a processor with AMX
set(CPACK_DEBIAN_PACKAGE_CONTROL_EXTRA ${debian}/conffiles ${debian}/postinst ${debian}/prerm ${debian}/postrm)
set(CPACK_DEBIAN_PACKAGE_CONTROL_STRICT_PERMISSION ON)
include(CPack)

# Run by CPack between staging the files and packing them: Debian's own habits.
set(usr ${CPACK_TEMPORARY_DIRECTORY}/usr)

file(GLOB pages ${usr}/share/man/*/*)
execute_process(COMMAND gzip -9n ${pages} COMMAND_ERROR_IS_FATAL ANY)
file(RENAME ${usr}/share/zsh/site-functions ${usr}/share/zsh/vendor-completions)

# Only the programs' libraries are dependencies. CPack's own scan would add those of the CUDA
# module, and the package must install where there is no GPU.
set(scratch ${CPACK_TOPLEVEL_DIRECTORY}/shlibdeps)
file(WRITE ${scratch}/debian/control "")
execute_process(COMMAND dpkg-shlibdeps -O --warnings=0 ${usr}/bin/muond ${usr}/bin/muonctl
  WORKING_DIRECTORY ${scratch} OUTPUT_VARIABLE libraries ERROR_VARIABLE complaint
  RESULT_VARIABLE failed OUTPUT_STRIP_TRAILING_WHITESPACE)
if(failed)
  message(FATAL_ERROR "The package needs dpkg-dev, and a build against Debian's libraries: ${failed}\n${complaint}")
endif()
string(REPLACE "shlibs:Depends=" "" libraries ${libraries})
string(APPEND CPACK_DEBIAN_PACKAGE_DEPENDS ", ${libraries}")

# Gives a program or module its identity (lib/base/identity.h): a hash of its sources. A GPU's bits
# also depend on the flags that the module is compiled with and on the compilers' versions, so its
# hash covers those too. A hash of the result would not do. Stripping changes that, and nvcc writes
# its process id and the source's folder into it.
#
# Included, this file defines the function below. The build runs it as a script, to compute the hash.

# Adds the identity to `target`. It covers the code under FOLDERS, and the compile commands of any
# targets whose names match TARGETS.
function(muond_add_identity target)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" TARGETS FOLDERS)
  set(output ${PROJECT_BINARY_DIR}/identity/${target}.c)
  # Linking with -ffast-math makes the whole process flush denormals to zero.
  set(link_flags "${CMAKE_EXE_LINKER_FLAGS} ${CMAKE_MODULE_LINKER_FLAGS}")
  add_custom_target(${target}_identity BYPRODUCTS ${output} VERBATIM COMMAND ${CMAKE_COMMAND}
    -DSOURCE=${PROJECT_SOURCE_DIR} -DBUILD=${PROJECT_BINARY_DIR} -DOUTPUT=${output}
    "-DFOLDERS=${arg_FOLDERS}" -DTARGETS=${arg_TARGETS}
    -DLINK_FLAGS=${link_flags} -P ${CMAKE_CURRENT_FUNCTION_LIST_FILE}
    COMMENT "Computing the identity of ${target}")
  # The Makefile generators know a by-product only in the folder that declares it.
  if(NOT EXISTS ${output})
    file(WRITE ${output} "")
  endif()
  target_sources(${target} PRIVATE ${output})
  add_dependencies(${target} ${target}_identity)
endfunction()

if(NOT CMAKE_SCRIPT_MODE_FILE)
  return()
endif()
cmake_minimum_required(VERSION 3.25)

# Leaves the words of a command that may change the code: no folders, and no -Werror. The options
# file that CMake may give nvcc has only the include folders.
function(keep_flags variable)
  string(REGEX REPLACE "(^|;)(-o|-c|-isystem|--options-file);" "\\1\\2=" kept "${${variable}}")
  list(FILTER kept EXCLUDE REGEX "^(-o=|-I|-isystem=|--options-file=|-f[a-z]+-prefix-map=)")
  list(FILTER kept EXCLUDE REGEX "^-(Werror|-Werror|Xptxas=--warning-as-error)")
  list(TRANSFORM kept REPLACE "^-c=.*/" "")
  list(JOIN kept " " kept)
  set(${variable} "${kept}" PARENT_SCOPE)
endfunction()

# Without the name that the compiler was called by, which starts the line.
function(version_of compiler result)
  execute_process(COMMAND ${compiler} --version OUTPUT_VARIABLE text COMMAND_ERROR_IS_FATAL ANY)
  string(REGEX MATCH " [^\n]*[0-9]\\.[0-9][^\n]*" text "${text}")
  set(${result} "${text}" PARENT_SCOPE)
endfunction()

set(facts "")
foreach(folder ${FOLDERS})
  file(GLOB_RECURSE files RELATIVE ${SOURCE} ${SOURCE}/${folder}/*)
  list(FILTER files INCLUDE REGEX "/[^./]+\\.(c|h|cu|cuh)$")
  foreach(file ${files})
    file(SHA256 ${SOURCE}/${file} hash)
    list(APPEND facts "${file} ${hash}")
  endforeach()
endforeach()

if(TARGETS)
  set(compilers "")
  file(STRINGS ${BUILD}/compile_commands.json lines ENCODING UTF-8
    REGEX "^ *\"command\":.*CMakeFiles/(${TARGETS})\\.dir/")
  if(NOT lines)
    message(FATAL_ERROR "${BUILD}/compile_commands.json has no command for ${TARGETS}")
  endif()
  foreach(line IN LISTS lines)
    string(REGEX REPLACE ",$" "" line "${line}")
    string(JSON command GET "{${line}}" command)
    separate_arguments(words UNIX_COMMAND "${command}")
    list(POP_FRONT words compiler)
    list(APPEND compilers ${compiler})
    keep_flags(words)
    list(APPEND facts "${words}")
  endforeach()

  list(REMOVE_DUPLICATES compilers)
  foreach(compiler ${compilers})
    version_of(${compiler} version)
    list(APPEND facts "${version}")
  endforeach()

  separate_arguments(words UNIX_COMMAND
    "${LINK_FLAGS} $ENV{NVCC_PREPEND_FLAGS} $ENV{NVCC_APPEND_FLAGS}")
  list(FILTER words EXCLUDE REGEX "^-(L|Wl,)") # these are for the linker, which does not round
  keep_flags(words)
  list(APPEND facts "${words}")
endif()

list(SORT facts)
string(SHA256 hash "${facts}")
string(SUBSTRING ${hash} 0 8 hash)
# It is written only if it differs, so that nothing is rebuilt without cause.
file(CONFIGURE OUTPUT ${OUTPUT} CONTENT
  "#include \"base/identity.h\"\n\nconst char mu_build_identity[] = \"${hash}\";\n")

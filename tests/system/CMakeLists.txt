# Each test_*.py is one CTest test. Debian's Python has the packages that scripts/install-deps adds.
find_program(SYSTEM_PYTHON python3 PATHS /usr/bin NO_DEFAULT_PATH)
find_program(SYSTEM_PYTHON python3 REQUIRED)

file(GLOB system_tests CONFIGURE_DEPENDS test_*.py)
foreach(path ${system_tests})
  string(REGEX REPLACE ".*/test_(.*)\\.py" "system.\\1" name ${path})
  add_test(NAME ${name} COMMAND ${SYSTEM_PYTHON} -m pytest -q -rs -p no:cacheprovider ${path})
  set_tests_properties(${name} PROPERTIES LABELS system TIMEOUT 600
    ENVIRONMENT "MUOND_BIN=${CMAKE_RUNTIME_OUTPUT_DIRECTORY};PYTHONDONTWRITEBYTECODE=1")
endforeach()
set_tests_properties(system.arm64 PROPERTIES TIMEOUT 1200) # it builds muond, and emulates it

# CI runs the tests of the socket and of the node daemon again, under the sanitizers.
set_property(TEST system.control system.unruly_clients system.node system.node_reports system.reload
  system.cluster APPEND PROPERTY LABELS socket)
if(MUOND_SANITIZE MATCHES address)
  # A daemon that a test kills has no exit status to show a fault by, so reports go to files.
  set(reports log_path=${PROJECT_BINARY_DIR}/sanitizer-report)
  get_directory_property(names TESTS)
  # Open MPI leaks. The sanitizer holds freed memory back, so memory cannot stay flat under it.
  set_property(TEST ${names} APPEND PROPERTY ENVIRONMENT
    ASAN_OPTIONS=${reports}:detect_leaks=0 UBSAN_OPTIONS=${reports} "PYTEST_ADDOPTS=-k 'not stay_flat'")
endif()

add_library(late_fence MODULE late_fence.c)
target_link_libraries(late_fence PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
set_target_properties(late_fence
  PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/lib)

add_library(shifted_clock MODULE shifted_clock.c)
set_target_properties(shifted_clock
  PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/lib)

add_library(odd_file_system MODULE odd_file_system.c)
target_link_libraries(odd_file_system PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
set_target_properties(odd_file_system
  PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/lib)

add_executable(launch_nodes launch_nodes.c)
target_link_libraries(launch_nodes PRIVATE mu_node)
set_target_properties(launch_nodes
  PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)

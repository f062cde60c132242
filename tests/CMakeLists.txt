pkg_check_modules(CMOCKA REQUIRED IMPORTED_TARGET cmocka)

add_subdirectory(bench)
add_subdirectory(unit)
add_subdirectory(system)
add_subdirectory(fuzz)
add_subdirectory(cuda_sim)

add_test(NAME python.package
  COMMAND ${PROJECT_SOURCE_DIR}/clients/python/tests/run ${CMAKE_CURRENT_BINARY_DIR}/venv -q)
set_tests_properties(python.package PROPERTIES LABELS python TIMEOUT 600)

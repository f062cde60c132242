# Built with the tests, and run by hand: docs/performance.md says how.

add_executable(matrix_libraries matrix_libraries.c)
target_link_libraries(matrix_libraries PRIVATE mu_cpu ${CMAKE_DL_LIBS})

add_executable(fma_peak fma_peak.c)
target_link_libraries(fma_peak PRIVATE mu_base)
target_compile_options(fma_peak PRIVATE -O2 -Wno-psabi)
if(NOT CMAKE_CROSSCOMPILING)
  target_compile_options(fma_peak PRIVATE -march=native)
endif()

add_executable(scaling scaling.c)
target_link_libraries(scaling PRIVATE test_traffic)

set_target_properties(matrix_libraries fma_peak scaling
  PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)

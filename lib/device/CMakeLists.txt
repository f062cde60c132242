# The interface, which is all that the layers above need.
add_library(mu_device STATIC cards.c memory.c)
target_link_libraries(mu_device PUBLIC mu_base)

# Each set of CPU kernels asks for its own instructions. More, from -march=native, would change bits.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_compile_options($<$<COMPILE_LANGUAGE:C>:-mno-avx>)
endif()
add_subdirectory(cpu)
add_subdirectory(cuda)

# Opens a back end by name, and tests it against the CPU's.
add_library(mu_backends STATIC
  open.c cuda/load.c self_test/case.c self_test/model_cases.c self_test/operations.c
  self_test/optimizer_cases.c self_test/oracle.c self_test/pass_cases.c self_test/self_test.c
  self_test/stopwatch.c self_test/test_case.c)
target_link_libraries(mu_backends PUBLIC mu_cpu PRIVATE ${CMAKE_DL_LIBS})

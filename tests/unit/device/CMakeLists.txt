# The plain versions are optimised in every build: they do the most arithmetic, and are not under test.
add_library(test_plain STATIC plain.c)
target_include_directories(test_plain PUBLIC ..)
target_compile_options(test_plain PUBLIC -O2)
target_link_libraries(test_plain PUBLIC mu_device)

add_library(device_test_case STATIC test_case.c)
target_link_libraries(device_test_case PUBLIC test_plain mu_cpu PkgConfig::CMOCKA)

foreach(name attention cards matmul row_operations shard_operations)
  add_unit_test(${name} LINK device_test_case)
endforeach()
add_unit_test(library LINK mu_cpu)
add_unit_test(memory LINK device_test_case mu_backends)

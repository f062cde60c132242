# The plain versions are optimised in every build: they do the most arithmetic, and are not on trial.
add_library(test_plain STATIC plain.c)
target_include_directories(test_plain PUBLIC ..)
target_compile_options(test_plain PUBLIC -O2)
target_link_libraries(test_plain PUBLIC mu_device)

add_library(test_trial STATIC trial.c)
target_link_libraries(test_trial PUBLIC test_plain mu_cpu PkgConfig::CMOCKA)

foreach(name attention products row_operations shard_operations)
  add_unit_test(${name} LINK test_trial)
endforeach()
add_unit_test(signals LINK mu_cpu)

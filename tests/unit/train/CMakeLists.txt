add_unit_test(rounds LINK mu_shard)
add_unit_test(whole_step LINK test_plain_muon test_reference mu_train mu_cpu)

add_library(test_traffic STATIC traffic.c)
target_include_directories(test_traffic PUBLIC ..)
target_link_libraries(test_traffic PUBLIC mu_train mu_cpu)
add_unit_test(network LINK test_traffic)

add_executable(scaling ${PROJECT_SOURCE_DIR}/tests/bench/scaling.c)
target_link_libraries(scaling PRIVATE test_traffic)
set_target_properties(scaling PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)

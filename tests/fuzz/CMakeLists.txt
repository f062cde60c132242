# scripts/fuzz builds these for libFuzzer. In any other build, each is a test that replays its seeds.
add_library(fuzz_common STATIC target.c)
target_link_libraries(fuzz_common PUBLIC mu_engine mu_lm mu_proto)

foreach(name bucket_run config declaration manifest message metrics run_folder safetensors store_reply tokens)
  add_executable(fuzz_${name} ${name}.c)
  target_link_libraries(fuzz_${name} PRIVATE fuzz_common)
  set_target_properties(fuzz_${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
  if(MUOND_SANITIZE MATCHES fuzzer)
    target_sources(fuzz_${name} PRIVATE fuzzer.c)
    target_link_options(fuzz_${name} PRIVATE -fsanitize=fuzzer)
  else()
    target_sources(fuzz_${name} PRIVATE replay.c)
    file(GLOB seeds CONFIGURE_DEPENDS seeds/${name}/*)
    add_test(NAME fuzz.${name} COMMAND fuzz_${name} ${seeds})
    set_tests_properties(fuzz.${name} PROPERTIES LABELS unit TIMEOUT 300)
  endif()
endforeach()

target_sources(fuzz_metrics PRIVATE
  ${PROJECT_SOURCE_DIR}/clients/muonctl/history.c
  ${PROJECT_SOURCE_DIR}/clients/muonctl/metrics_reader.c)
target_link_libraries(fuzz_bucket_run PRIVATE mu_run)
target_link_libraries(fuzz_metrics PRIVATE mu_run)
target_link_libraries(fuzz_run_folder PRIVATE mu_run)
target_link_libraries(fuzz_declaration PRIVATE mu_external)

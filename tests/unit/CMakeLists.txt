# Builds NAME.c, and any further sources, against the libraries after LINK.
function(add_unit_test name)
  cmake_parse_arguments(PARSE_ARGV 1 test "" "" LINK)
  add_executable(test_${name} ${name}.c ${test_UNPARSED_ARGUMENTS})
  target_include_directories(test_${name} PRIVATE ${PROJECT_SOURCE_DIR}/tests/unit)
  target_link_libraries(test_${name} PRIVATE ${test_LINK} PkgConfig::CMOCKA)
  set_target_properties(test_${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
  set_property(GLOBAL APPEND PROPERTY MUOND_UNIT_TESTS test_${name})
  add_test(NAME unit.${name} COMMAND test_${name})
  set_tests_properties(unit.${name} PROPERTIES LABELS unit TIMEOUT 300)
endfunction()

add_subdirectory(device)
add_subdirectory(model)

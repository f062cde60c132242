pkg_check_modules(CMOCKA REQUIRED IMPORTED_TARGET cmocka)

add_subdirectory(bench)
add_subdirectory(unit)
add_subdirectory(system)
add_subdirectory(fuzz)
add_subdirectory(avx512_sim)
add_subdirectory(cuda_sim)

add_test(NAME python.package
  COMMAND ${PROJECT_SOURCE_DIR}/clients/python/tests/run ${CMAKE_CURRENT_BINARY_DIR}/venv -q)
set_tests_properties(python.package PROPERTIES LABELS python TIMEOUT 600)

# Without the simulator these check what they can: the bundle on the CPU, and gpu-check's parts.
set(bundle_environment MUOND_BIN=${CMAKE_RUNTIME_OUTPUT_DIRECTORY} PYTHONDONTWRITEBYTECODE=1)
if(TARGET cuda_sim_module)
  list(APPEND bundle_environment MUOND_CUDA_MODULE=$<TARGET_FILE:cuda_sim_module>)
endif()
foreach(name archive gpu_check operations)
  add_test(NAME bundle.${name} COMMAND ${SYSTEM_PYTHON} -m pytest -q -rs -p no:cacheprovider
    ${CMAKE_CURRENT_SOURCE_DIR}/bundle/test_${name}.py)
  set_tests_properties(bundle.${name}
    PROPERTIES LABELS bundle TIMEOUT 600 ENVIRONMENT "${bundle_environment}")
endforeach()

if(NOT TARGET mu_cuda)
  return()
endif()
enable_language(CXX)
if(NOT CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  message(STATUS "Leaving out the CUDA simulator, which needs g++")
  return()
endif()

get_target_property(cuda_includes mu_cuda_sources INTERFACE_INCLUDE_DIRECTORIES)
add_library(cuda_sim STATIC
  sim/access.c sim/card.c sim/cublas.c sim/grid.c sim/memory.c sim/nccl.c sim/stream.c)
target_include_directories(cuda_sim PUBLIC .)
target_include_directories(cuda_sim SYSTEM PUBLIC ${cuda_includes})
target_link_libraries(cuda_sim PUBLIC mu_base MPI::MPI_C)
target_compile_options(cuda_sim PRIVATE -O3 -fvisibility=hidden)

# A .cu file is C++ here. The sanitizers' instrumentation makes each of its loads and stores call
# sim/access.c; their libraries stay out.
set(kernel_options -std=c++17 "SHELL:-include sim/prelude.h" -O1 -g1 -ffp-contract=off
    -fno-strict-aliasing -fno-exceptions -fsanitize=thread,alignment,bounds
    --param=tsan-instrument-func-entry-exit=0 -Wall -Wno-unknown-pragmas
    $<$<BOOL:${MUOND_WERROR}>:-Werror>)
target_compile_options(cuda_sim INTERFACE "$<$<COMPILE_LANGUAGE:CXX>:${kernel_options}>")
get_target_property(kernels mu_cuda_sources INTERFACE_SOURCES)
list(FILTER kernels INCLUDE REGEX "\\.cu$")
set_source_files_properties(${kernels} mistakes.cu PROPERTIES LANGUAGE CXX)

# The back end as it is, with the simulator in the place of NVIDIA's libraries.
add_library(cuda_sim_module MODULE)
target_link_libraries(cuda_sim_module PRIVATE mu_cuda_sources cuda_sim)
set_target_properties(cuda_sim_module PROPERTIES
  PREFIX "" C_VISIBILITY_PRESET hidden CXX_VISIBILITY_PRESET hidden)

function(add_sim_test name source)
  cmake_parse_arguments(PARSE_ARGV 2 test "" "" LINK)
  add_executable(cuda_sim_${name} ${source})
  target_link_libraries(cuda_sim_${name} PRIVATE ${test_LINK} PkgConfig::CMOCKA)
  set_target_properties(cuda_sim_${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
  add_dependencies(cuda_sim_${name} cuda_sim_module)
  add_test(NAME cuda_sim.${name} COMMAND cuda_sim_${name})
  set_tests_properties(cuda_sim.${name} PROPERTIES LABELS cuda_sim TIMEOUT 300
    ENVIRONMENT MUOND_CUDA_MODULE=$<TARGET_FILE:cuda_sim_module>)
endfunction()

add_sim_test(operations operations.c LINK mu_backends)
add_sim_test(mistakes mistakes.cu LINK cuda_sim)

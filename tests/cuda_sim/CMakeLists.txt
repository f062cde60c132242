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
  sim/access.c sim/async_copy.c sim/card.c sim/cublas.c sim/driver.c sim/grid.c sim/memory.c sim/nccl.c
  sim/stream.c sim/warp.c)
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
set_source_files_properties(${kernels} layouts.cu mistakes.cu PROPERTIES LANGUAGE CXX)

# The back end as it is, with the simulator in the place of NVIDIA's libraries.
add_library(cuda_sim_module MODULE)
target_link_libraries(cuda_sim_module PRIVATE mu_cuda_sources cuda_sim)
set_target_properties(cuda_sim_module PROPERTIES
  PREFIX "" C_VISIBILITY_PRESET hidden CXX_VISIBILITY_PRESET hidden)
muond_add_identity(cuda_sim_module TARGETS "cuda_sim|cuda_sim_module|mu_base"
  FOLDERS lib/base lib/device tests/cuda_sim/sim)

function(add_sim_program name source)
  add_executable(cuda_sim_${name} ${source})
  target_link_libraries(cuda_sim_${name} PRIVATE ${ARGN} PkgConfig::CMOCKA)
  set_target_properties(cuda_sim_${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
endfunction()

function(add_sim_test name)
  set(environment MUOND_CUDA_MODULE=$<TARGET_FILE:cuda_sim_module>
      OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
      MUOND_BIN=${CMAKE_RUNTIME_OUTPUT_DIRECTORY} PYTHONDONTWRITEBYTECODE=1)
  add_test(NAME cuda_sim.${name} COMMAND ${ARGN})
  set_tests_properties(cuda_sim.${name} PROPERTIES LABELS cuda_sim TIMEOUT 300 ENVIRONMENT "${environment}")
endfunction()

add_sim_program(mistakes mistakes.cu cuda_sim)
add_sim_test(mistakes cuda_sim_mistakes)

add_sim_program(layouts layouts.cu cuda_sim)
add_sim_test(layouts cuda_sim_layouts)

add_sim_program(attention attention.c mu_backends test_plain)
add_sim_test(attention cuda_sim_attention)

add_sim_program(operations operations.c mu_backends)
add_sim_test(operations cuda_sim_operations)

add_sim_program(digests digests.c mu_backends)
add_sim_test(digests cuda_sim_digests)

add_sim_program(exchanges exchanges.c mu_backends mu_mpi cuda_sim)
foreach(name through_nccl on_a_shared_card with_a_shared_card_hidden with_a_rank_that_cannot_join
        on_one_card_as_several_hosts with_two_messages_for_a_peer without_a_cap_on_multiprocessors
        of_different_sizes without_the_wait that_nobody_answers)
  add_sim_test(exchanges_${name} mpirun -np 3 --oversubscribe --bind-to none --mca pml ob1
    --mca btl self,vader $<TARGET_FILE:cuda_sim_exchanges> ${name})
endforeach()

# The real muond.
foreach(name training adapters fused cards diagnostics driver identity live_reload nccl placement
             pretrained waits)
  add_sim_test(${name} ${SYSTEM_PYTHON} -m pytest -q -rs -p no:cacheprovider
    ${CMAKE_CURRENT_SOURCE_DIR}/test_${name}.py)
endforeach()

add_library(mu_cpu STATIC cpu.c digest.c instruction_sets.c library.c packed_weights.c)
target_link_libraries(mu_cpu PUBLIC mu_device PRIVATE ${CMAKE_DL_LIBS})

# The kernels that only activations go through, and the rest.
set(model_kernels attention.c layers.c matmul.c rmsnorm.c)
set(all_kernels ${model_kernels} elementwise.c optimizer.c)

function(add_instruction_set name sources)
  add_library(mu_cpu_${name} OBJECT ${sources})
  target_compile_definitions(mu_cpu_${name} PRIVATE MU_CPU_SET=${name})
  target_compile_options(mu_cpu_${name} PRIVATE $<IF:$<CONFIG:Debug>,-O1,-O3> -Wno-psabi ${ARGN})
  target_link_libraries(mu_cpu_${name} PRIVATE mu_base)
  target_sources(mu_cpu PRIVATE $<TARGET_OBJECTS:mu_cpu_${name}>)
endfunction()

add_instruction_set(generic "${all_kernels}")
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c)
  add_instruction_set(avx2 "${all_kernels}" -mavx2 -mfma -mf16c)
  add_instruction_set(avx512 "${all_kernels}" ${avx512})
  add_instruction_set(avx512_bf16 "${model_kernels}" ${avx512} -mavx512bf16)
endif()

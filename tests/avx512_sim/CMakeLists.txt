# The kernels for AVX-512, with and without BF16, on emulated instructions. QEMU has none of them.
if(NOT TARGET mu_cpu_avx512)
  return()
endif()
set(host_options -mavx2 -mfma -Wno-psabi)
get_target_property(cpu_folder mu_cpu SOURCE_DIR)

# Its objects take the place of mu_cpu's, and it has every instruction set.
add_library(avx512_sim OBJECT intrinsics.c ${cpu_folder}/instruction_sets.c)
target_compile_options(avx512_sim PRIVATE -O3 ${host_options} "-D__builtin_cpu_supports(feature)=1")
target_link_libraries(avx512_sim PUBLIC mu_cpu)

function(emulate_instruction_set name)
  get_target_property(sources mu_cpu_${name} SOURCES)
  list(TRANSFORM sources PREPEND ${cpu_folder}/)
  add_library(${name}_emulated OBJECT ${sources})
  target_compile_definitions(${name}_emulated PRIVATE MU_CPU_SET=${name} ${ARGN})
  target_compile_options(${name}_emulated PRIVATE -O1 -g0 ${host_options})
  target_include_directories(${name}_emulated PRIVATE .)
  target_link_libraries(${name}_emulated PRIVATE mu_base)
  set_target_properties(${name}_emulated PROPERTIES EXPORT_COMPILE_COMMANDS OFF) # for clang-tidy
  target_sources(avx512_sim INTERFACE $<TARGET_OBJECTS:${name}_emulated>)
endfunction()

emulate_instruction_set(avx512 __AVX512F__)
emulate_instruction_set(avx512_bf16 __AVX512F__ __AVX512BF16__)

add_executable(muond_avx512_sim ${PROJECT_SOURCE_DIR}/daemon/main.c)
target_link_libraries(muond_avx512_sim PRIVATE avx512_sim mu_node)
set_target_properties(muond_avx512_sim PROPERTIES OUTPUT_NAME muond
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/avx512_sim)

# These compare each set's results with plain versions in fp64, and their bits with each other.
foreach(name attention matmul row_operations shard_operations)
  add_unit_test(avx512_sim_${name} MAIN ../unit/device/${name}.c LINK avx512_sim device_test_case)
endforeach()

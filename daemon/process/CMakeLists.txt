add_library(mu_process STATIC
  build.c log.c prepare.c signals.c)
target_link_libraries(mu_process PUBLIC mu_backends mu_cli mu_mpi)
target_include_directories(mu_process PUBLIC ${PROJECT_SOURCE_DIR})

muond_add_identity(mu_process FOLDERS daemon lib proto)

add_library(mu_daemon STATIC
  board.c check.c commands.c control.c job.c lifecycle.c listener.c log.c options.c rank.c report.c
  saving.c server.c signals.c status.c)
target_link_libraries(mu_daemon PUBLIC mu_backends mu_cli mu_proto mu_train PkgConfig::LIBUV)

add_executable(muond main.c)
target_link_libraries(muond PRIVATE mu_daemon mu_mpi)

# What the command lines of both programs share.
add_library(mu_cli STATIC flags.c print.c)
target_include_directories(mu_cli PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(mu_cli PUBLIC mu_base)

add_executable(muonctl connect.c control.c diff.c export.c inspect.c list.c main.c show_status.c)
target_link_libraries(muonctl PRIVATE mu_cli mu_plan mu_proto)

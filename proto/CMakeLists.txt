add_library(mu_proto STATIC address.c client.c message.c methods.c)
target_include_directories(mu_proto PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(mu_proto PUBLIC mu_base)

# The interface, which is all that the layers above need.
add_library(mu_device STATIC memory.c)
target_link_libraries(mu_device PUBLIC mu_base)

add_subdirectory(cpu)

# Opens a back end by name.
add_library(mu_backends STATIC device.c)
target_link_libraries(mu_backends PUBLIC mu_cpu)

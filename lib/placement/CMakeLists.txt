add_library(mu_placement STATIC placement.c)
target_link_libraries(mu_placement PUBLIC mu_base PkgConfig::HWLOC)

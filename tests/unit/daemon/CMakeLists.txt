add_unit_test(lifecycle LINK mu_daemon)
foreach(name openmpi roster seal)
  add_unit_test(${name} LINK mu_node PkgConfig::SODIUM)
endforeach()

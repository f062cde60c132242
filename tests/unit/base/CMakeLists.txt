foreach(name dtype elementary file json keys locale pool random sum text yield)
  add_unit_test(${name} LINK mu_base)
endforeach()
target_link_libraries(test_locale PRIVATE mu_data mu_restore)

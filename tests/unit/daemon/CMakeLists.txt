add_unit_test(lifecycle LINK mu_daemon)

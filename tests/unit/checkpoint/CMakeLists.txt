add_unit_test(save_faults disk.c restart.c LINK mu_train mu_cpu)
target_link_options(test_save_faults PRIVATE -Wl,--wrap=clock_gettime)

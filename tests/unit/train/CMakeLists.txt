add_unit_test(rounds LINK mu_shard)
add_unit_test(whole_step LINK test_plain_muon test_reference mu_train mu_cpu)

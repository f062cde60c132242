add_unit_test(placement LINK mu_placement)

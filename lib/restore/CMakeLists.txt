add_library(mu_restore STATIC
  arithmetic.c origin.c plan.c reconcile.c reconcile_groups.c reconcile_model.c
  reconcile_states.c retune.c rules.c saved_groups.c)
target_link_libraries(mu_restore PUBLIC mu_checkpoint mu_config)

add_library(mu_engine STATIC
  average.c batch.c buffers.c diagnostics.c first_weights.c footprint.c maxima.c prefetch.c
  state.c step.c trainer.c validation.c verify.c)
target_link_libraries(mu_engine PUBLIC mu_restore)

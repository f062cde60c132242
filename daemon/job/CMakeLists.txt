add_library(mu_job STATIC
  device_setup.c job.c launch_spec.c notice.c options.c pause_file.c placer.c slurm.c)
target_link_libraries(mu_job PUBLIC mu_external mu_lm mu_process mu_run mu_storage PRIVATE mu_placement)

add_library(mu_checkpoint STATIC
  average.c bucket_store.c catalog.c checkpoint.c commit_log.c folder_store.c heartbeat.c load.c lock.c
  owner.c retention.c safetensors.c saver.c store.c waste.c writer.c)
target_link_libraries(mu_checkpoint PUBLIC mu_comm mu_device mu_storage)

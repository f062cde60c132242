add_library(mu_hub STATIC export.c folder.c sample.c tokenizer.c trained.c)
target_link_libraries(mu_hub PUBLIC mu_checkpoint mu_model)

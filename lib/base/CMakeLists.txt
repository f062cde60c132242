add_library(mu_base STATIC
  dtype.c elementary.c error.c file.c fs.c host.c json.c keys.c mount.c path.c pool.c random.c
  schema.c sum.c text.c thread.c ticker.c yield.c)
target_link_libraries(mu_base PUBLIC PkgConfig::JANSSON PkgConfig::XXHASH Threads::Threads m)
target_include_directories(mu_base PUBLIC ..)

# The scans of a whole checkpoint must be vectorised, which GCC does not do at -O2.
set_source_files_properties(dtype.c PROPERTIES COMPILE_OPTIONS -O3)

/* Which of the CPU's kernels this processor runs, and which of those MUOND_CPU allows. */
#pragma once

#include "device/device.h"

/* The name of the index-th instruction set that this processor runs, best first; then NULL. */
const char *mu_cpu_instruction_set(int index);

/* The best of them that MUOND_CPU allows. The name of another architecture's set caps nothing. */
const char *mu_cpu_chosen_set(mu_error *error);

/* Whether MUOND_CPU is set. AMX is above every cap. */
bool mu_cpu_is_capped(void);

/* Puts a set's kernels into `ops`, and tells `device` whose bits they give. */
bool mu_cpu_install_set(const char *name, mu_device_ops *ops, mu_device *device, mu_error *error);

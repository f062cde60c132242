/* What this program is. */
#pragma once

#include "base/text.h"

/* The version, and a hash of the program: two builds give the same bits if these are the same. */
mu_text mu_version_build(void);

/* muond --version: the build, its back ends, and the libraries that it has loaded. */
void mu_version_print(void);

/* A fuzz target: one parser, driven by libFuzzer (fuzzer.c) or by its seeds alone (replay.c). */
#pragma once

#include "base/common.h"

#include <assert.h>

/* Called once, within a scratch folder that stays the working folder. */
void target_prepare(void);

/* Whether the parser takes the input. */
bool target_accepts(const char *input, int64_t size);

/* Enters a new folder, which is removed when the program ends. */
void enter_scratch(void);

void put_file(const char *path, const void *bytes, int64_t size);

/* Passes `ok` on, after checking that a refusal gives its reason, and blames the input. */
bool verdict(bool ok, const mu_error *error);

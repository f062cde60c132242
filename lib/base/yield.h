/*
 * A thread that polls yields between its turns, so that a rank on the same CPU can run. But a busy
 * program there keeps the CPU for a whole time slice, and a step may have thousands of waits. A
 * thread that sleeps instead is soon let back in. So one whose yield took long stops yielding for
 * a while.
 */
#pragma once

#include <stdbool.h>

/* Returns false, without yielding, if the caller should sleep instead. */
bool mu_try_yield(void);

/*
 * Tells systemd how the service is doing, as sd_notify(3) does. The protocol is one datagram, and
 * a build without root rarely has libsystemd's headers.
 */
#pragma once

#include "base/error.h"

/* Does nothing outside a service. */
void mu_notify(const char *format, ...) MU_PRINTF(1);

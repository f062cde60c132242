/* What muonctl watch shows, as a frame or as a line. */
#pragma once

#include "history.h"
#include "screen.h"

#include <jansson.h>

typedef struct {
    json_t *status;
    mu_history history;
    mu_error history_fault;
} mu_view;

void mu_view_draw(const mu_view *view, mu_screen *screen);
void mu_view_print_line(const mu_view *view);

bool mu_view_is(const mu_view *view, const char *state);

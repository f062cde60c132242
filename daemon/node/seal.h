/*
 * Authenticates the lines between two node daemons.
 *
 * Each side opens with a greeting that holds its name and a random nonce. Each direction's key is a
 * keyed BLAKE2b hash of both greetings, and each line carries a MAC of its number and its text. So
 * a line is good once, on one connection, in one direction. Nothing is encrypted.
 */
#pragma once

#include "base/text.h"

#include <jansson.h>

enum { MU_SEAL_BYTES = 32 };

typedef struct {
    unsigned char bytes[MU_SEAL_BYTES];
} mu_secret;

typedef struct {
    mu_secret key;
    uint64_t lines;
} mu_seal_direction;

typedef struct {
    mu_seal_direction out, in;
} mu_seal;

/* Fails with MU_CONFIG on a file that is missing, short, or open to all users. */
bool mu_secret_read(mu_secret *secret, const char *path, mu_error *error);

/* A line of JSON with the "node" and a fresh nonce, for free(). */
char *mu_seal_greeting(const char *node);

/* The greetings must differ, or a line could be reflected to its sender. */
mu_seal mu_seal_begin(const mu_secret *secret, const char *ours, const char *theirs);

/* What goes before `text` on the next line that is sent. */
mu_text mu_seal_sign(mu_seal *seal, const char *text);

/* The text of the next line that is received, or NULL if that is not genuine. */
const char *mu_seal_open(mu_seal *seal, const char *line);

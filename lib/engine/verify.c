#include "engine/verify.h"

#include "base/json.h"

#include <limits.h>
#include <unistd.h>

static const int64_t checksum_bytes = MU_CHECKSUM_WORDS * sizeof(uint64_t);

void mu_verifier_take_memory(mu_verifier *verifier, mu_memory *memory)
{
    int64_t bytes = MU_VERIFY_PASSES * checksum_bytes,
            world_size = verifier->sharding->comm->world_size;
    verifier->words = mu_memory_take_bytes(memory, MU_MEMORY_WORKSPACE, bytes);
    verifier->host_words = mu_memory_take_bytes(memory, MU_MEMORY_HOST, bytes);
    verifier->checksums = mu_memory_take_bytes(memory, MU_MEMORY_HOST,
                                               world_size * (int64_t)sizeof *verifier->checksums);
}

uint64_t *mu_verifier_begin(mu_verifier *verifier, mu_verify_pass pass)
{
    mu_device *device = verifier->sharding->device;
    uint64_t *words = verifier->words + (int64_t)pass * MU_CHECKSUM_WORDS;
    device->ops->zero(device, (mu_buffer){words, MU_FP32}, checksum_bytes / mu_dtype_size(MU_FP32));
    return words;
}

void mu_verifier_fetch(mu_verifier *verifier)
{
    mu_device *device = verifier->sharding->device;
    device->ops->download(device, verifier->host_words, verifier->words,
                          MU_VERIFY_PASSES * checksum_bytes);
}

static void gather_checksums(mu_verifier *verifier)
{
    mu_comm *comm = verifier->sharding->comm;
    size_t size = (size_t)comm->world_size * sizeof *verifier->checksums;
    memset(verifier->checksums, 0, size);
    for (int64_t pass = 0; pass < MU_VERIFY_PASSES; pass++)
        verifier->checksums[comm->rank][pass] =
            mu_checksum_value(verifier->host_words + pass * MU_CHECKSUM_WORDS);
    mu_comm_all_reduce(comm, verifier->checksums, size);
}

/* A new array with "rank 3 (cuda:1 on HOST)" for each rank, or NULL. Collective. */
static json_t *name_ranks(const mu_sharding *sharding)
{
    char host[HOST_NAME_MAX + 1] = "";
    gethostname(host, sizeof host - 1);
    json_t *name = mu_json_text(
        mu_text_of("rank %d (%s on %s)", sharding->comm->rank, sharding->device->name.text, host)
            .text);
    json_t *names = mu_comm_all_gather_json(sharding->comm, name, &(mu_error){0});
    json_decref(name);
    return names;
}

static mu_text name_of(const json_t *names, int rank)
{
    const char *name = json_string_value(json_array_get(names, (size_t)rank));
    return name ? mu_text_of("%s", name) : mu_text_of("rank %d", rank);
}

/* One faulty rank is in at most two pairs, and if in two, that singles it out. */
bool mu_verifier_compare(mu_verifier *verifier, int64_t check, mu_rounds rounds, mu_error *error)
{
    int pairs[2][2], count = 0;
    gather_checksums(verifier);
    for (int rank = 0; rank < rounds.world_size && count < MU_COUNT(pairs); rank++) {
        int partner = mu_verify_partner(check, rank, rounds.world_size);
        bool differs = mu_rounds_micro_batch(rounds, 0, partner) >= 0 &&
                       verifier->checksums[rank][MU_VERIFY_REPEAT] !=
                           verifier->checksums[partner][MU_VERIFY_ORIGINAL];
        if (differs && !(count == 1 && pairs[0][0] == rank && pairs[0][1] == partner)) {
            pairs[count][0] = partner;
            pairs[count++][1] = rank;
        }
    }
    if (!mu_comm_agree(verifier->sharding->comm, true, error))
        return false;
    if (count == 0)
        return true;

    json_t *names = name_ranks(verifier->sharding);
    mu_text again = {""};
    if (count > 1)
        again = mu_text_of(", and so did %s and %s", name_of(names, pairs[1][0]).text,
                           name_of(names, pairs[1][1]).text);
    mu_error_set(
        error, MU_INTERRUPTED,
        "%s and %s got different bits from one micro-batch%s; suspect %sthe hardware. "
        "Nothing more is saved, and a restart goes on from the last checkpoint",
        name_of(names, pairs[0][0]).text,
        rounds.world_size == 1 ? "its own repeat" : name_of(names, pairs[0][1]).text, again.text,
        verifier->suspects_model ? "a loss function that is not deterministic, or else " : "");
    json_decref(names);
    return false;
}

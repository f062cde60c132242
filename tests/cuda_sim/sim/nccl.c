/*
 * NCCL's non-blocking communicator and its groups of sends and receives, over the process's MPI.
 *
 * A send ends only when its receive has begun, and both must have one size. A group stays "in
 * progress" until its stream has got to it, since a simulated GPU works only while its host asks.
 * Nothing tells a rank that its peer has aborted, as nothing does over NVLink.
 */
#include "sim/sim.h"

#include <mpi.h>
#include <nccl.h>
#include <stdio.h>
#include <string.h>

enum { GREETING_TAG = 1000, TRANSFER_TAG, MOST_RANKS = 16, MOST_TRANSFERS = 1024 };
#define BUFFER_BYTES (16 * MU_MIB) /* what a communicator takes of its card */

typedef struct {
    ncclUniqueId id;
    int ranks, card;
} greeting;

typedef struct {
    void *data, *copy; /* on the device, and what MPI sees */
    int bytes, peer;
    bool sends;
} transfer;

typedef struct {
    ncclComm_t comm;
    cudaStream_t stream;
    bool queued, begun;
    int count;
    transfer transfers[MOST_TRANSFERS];
    MPI_Request requests[MOST_TRANSFERS];
} group;

/* Never freed, since MPI may still hold its buffers. */
struct ncclComm {
    ncclResult_t state;
    bool greeting, ended;
    int rank, ranks, unfinished;
    greeting greetings[MOST_RANKS + 1]; /* the last is ours */
    MPI_Request requests[2 * MOST_RANKS];
    group *pending;
    void *buffers;
};

/* The header leaves their parameters open. */
ncclResult_t ncclGroupStart(void), ncclGroupEnd(void); /* NOLINT(*redundant-declaration) */

static group *open_group;
static const char *last_error = "";

static ncclResult_t fail(ncclComm_t comm, ncclResult_t result, const char *why)
{
    sim_complain("%s", last_error = why);
    if (comm)
        comm->state = result;
    return result;
}

const char *ncclGetErrorString(ncclResult_t result)
{
    return result == ncclUnhandledCudaError ? "unhandled cuda error"
           : result == ncclRemoteError      ? "remote process exited or there was a network error"
                                            : "invalid usage";
}

const char *ncclGetLastError(ncclComm_t comm)
{
    return last_error;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *uniqueId)
{
    for (size_t i = 0; i < sizeof uniqueId->internal; i++)
        uniqueId->internal[i] = (char)sim_random(256);
    return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int nranks, ncclUniqueId commId, int rank,
                                    ncclConfig_t *config)
{
    int world_rank;
    MPI_Comm_rank(MPI_COMM_WORLD, &world_rank);
    *comm = NULL;
    if (sim_status())
        return ncclUnhandledCudaError;
    if (config->magic != 0xcafebeef || config->blocking != 0)
        return fail(NULL, ncclInvalidArgument, "only a non-blocking communicator can be left");
    if (rank != world_rank || rank >= nranks || nranks > MOST_RANKS || sim_injects("join"))
        return fail(NULL, ncclInvalidArgument, "this rank cannot join");
    void *buffers;
    if (cudaMalloc(&buffers, BUFFER_BYTES) != cudaSuccess)
        return fail(NULL, ncclUnhandledCudaError, "the card has no room for a communicator");
    ncclComm_t c = *comm = malloc(sizeof *c);
    if (!c)
        return ncclSystemError;
    *c =
        (struct ncclComm){.state = ncclInProgress, .greeting = true, .rank = rank, .ranks = nranks};
    c->buffers = buffers;
    c->greetings[MOST_RANKS] = (greeting){commId, nranks, sim_card()};
    for (int peer = 0; peer < nranks; peer++) {
        MPI_Irecv(&c->greetings[peer], sizeof(greeting), MPI_BYTE, peer, GREETING_TAG,
                  MPI_COMM_WORLD, &c->requests[peer]);
        MPI_Isend(&c->greetings[MOST_RANKS], sizeof(greeting), MPI_BYTE, peer, GREETING_TAG,
                  MPI_COMM_WORLD, &c->requests[nranks + peer]);
    }
    return ncclInProgress;
}

static void hear_greetings(ncclComm_t comm)
{
    int done;
    MPI_Testall(2 * comm->ranks, comm->requests, &done, MPI_STATUSES_IGNORE);
    if (!done)
        return;
    comm->greeting = false;
    comm->state = ncclSuccess;
    const greeting *ours = &comm->greetings[MOST_RANKS];
    for (int peer = 0; peer < comm->ranks; peer++) {
        const greeting *theirs = &comm->greetings[peer];
        if (theirs->ranks != ours->ranks || memcmp(&theirs->id, &ours->id, sizeof ours->id) != 0)
            fail(comm, ncclInvalidUsage, "the ranks disagree on the id or on their number");
        if (theirs->card == ours->card && peer != comm->rank)
            fail(comm, ncclInvalidUsage, "two ranks are on one GPU");
    }
}

/* Each transfer has a tick of its own, so that overlapping ones are a race. */
static void begin_group(group *g)
{
    sim_begin_interval((unsigned)g->count);
    for (int i = 0; i < g->count; i++, sim_now.tick++) {
        transfer *t = &g->transfers[i];
        if (!sim_touch(t->data, (size_t)t->bytes, !t->sends))
            return;
        if (!(t->copy = malloc((size_t)t->bytes)))
            abort();
        if (t->sends) {
            memcpy(t->copy, t->data, (size_t)t->bytes);
            *(char *)t->copy ^= sim_injects("garble") ? 1 : 0;
            MPI_Issend(t->copy, t->bytes, MPI_BYTE, t->peer, TRANSFER_TAG, MPI_COMM_WORLD,
                       &g->requests[i]);
        } else {
            MPI_Irecv(t->copy, t->bytes, MPI_BYTE, t->peer, TRANSFER_TAG, MPI_COMM_WORLD,
                      &g->requests[i]);
        }
    }
}

static bool end_transfer(group *g, int index)
{
    transfer *t = &g->transfers[index];
    MPI_Status status;
    int done = 1, bytes = 0;
    if (!t->copy)
        return true;
    int result = MPI_Test(&g->requests[index], &done, &status);
    if (result == MPI_SUCCESS && !done)
        return false;
    if (result == MPI_SUCCESS && !t->sends)
        MPI_Get_count(&status, MPI_BYTE, &bytes);
    if (!t->sends && bytes != t->bytes)
        fail(g->comm, ncclInvalidUsage, "a send and its receive differ in size");
    else if (!t->sends && sim_expose(t->data, (size_t)bytes))
        memcpy(t->data, t->copy, (size_t)bytes);
    free(t->copy);
    t->copy = NULL;
    return true;
}

/* After an error, the group hangs until the communicator is aborted. */
static bool run_group(void *arguments)
{
    group *g = *(group **)arguments;
    ncclComm_t comm = g->comm;
    if (comm->ended)
        return true;
    if (comm->state != ncclSuccess && comm->state != ncclInProgress)
        return false;
    if (!g->begun) {
        comm->pending = NULL;
        comm->state = ncclSuccess;
        g->begun = true;
        if (sim_injects("nccl"))
            fail(comm, ncclRemoteError, "an injected network error");
        else
            begin_group(g);
        return false;
    }
    bool done = true;
    for (int i = 0; i < g->count; i++)
        done &= end_transfer(g, i);
    if (done) {
        comm->unfinished--;
        free(g);
    }
    return done;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *asyncError)
{
    if (!comm || comm->ended)
        return fail(NULL, ncclInvalidArgument, "the communicator is gone");
    group *g = comm->pending;
    if (comm->greeting) {
        hear_greetings(comm);
    } else if (g && !g->queued) {
        /* Only now, so that what the caller queued too early comes before the group. */
        group **queued = sim_queue(g->stream, run_group, sizeof(group *));
        if (queued)
            *queued = g;
        else
            fail(comm, ncclUnhandledCudaError, "the stream is not open");
        g->queued = true;
    } else if (g && comm->state == ncclInProgress) {
        sim_advance(g->stream, 0);
    }
    *asyncError = g && sim_status() ? ncclUnhandledCudaError : comm->state;
    return ncclSuccess;
}

ncclResult_t ncclGroupStart(void)
{
    if (open_group)
        return fail(NULL, ncclInvalidUsage, "groups within groups are not simulated");
    open_group = calloc(1, sizeof *open_group);
    return open_group ? ncclSuccess : ncclSystemError;
}

static ncclResult_t add_transfer(void *data, size_t count, ncclDataType_t type, int peer,
                                 bool sends, ncclComm_t comm, cudaStream_t stream)
{
    group *g = open_group;
    if (!comm || comm->ended || comm->state != ncclSuccess)
        return fail(NULL, ncclInvalidUsage, "the communicator is busy, has failed or is gone");
    if (!g || (g->count && (g->comm != comm || g->stream != stream)) ||
        g->count == MOST_TRANSFERS || type != ncclUint8 || count == 0 || count > INT32_MAX)
        return fail(comm, ncclInvalidUsage, "only groups of bytes on one stream are simulated");
    if (peer < 0 || peer >= comm->ranks || !sim_is_allocated(data, count))
        return fail(comm, ncclInvalidArgument, "no such peer, or not within device memory");
    g->comm = comm;
    g->stream = stream;
    g->transfers[g->count++] = (transfer){data, NULL, (int)count, peer, sends};
    return ncclSuccess;
}

ncclResult_t ncclSend(const void *sendbuff, size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t stream)
{
    return add_transfer((void *)sendbuff, count, datatype, peer, true, comm, stream);
}

ncclResult_t ncclRecv(void *recvbuff, size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t stream)
{
    return add_transfer(recvbuff, count, datatype, peer, false, comm, stream);
}

ncclResult_t ncclGroupEnd(void)
{
    group *g = open_group;
    open_group = NULL;
    if (!g)
        return fail(NULL, ncclInvalidUsage, "no group is open");
    ncclComm_t comm = g->comm;
    if (!comm || comm->state != ncclSuccess) {
        free(g);
        return comm ? comm->state : ncclSuccess;
    }
    comm->pending = g;
    comm->unfinished++;
    return comm->state = ncclInProgress;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm)
{
    if (comm->ended || comm->state != ncclSuccess || comm->unfinished)
        return fail(comm, ncclInvalidUsage, "the communicator to finalize is not at rest");
    return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm)
{
    if (comm->ended || open_group)
        return fail(NULL, ncclInvalidUsage, "the communicator is gone, or a group is open");
    comm->ended = true;
    return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm)
{
    ncclResult_t result = ncclCommFinalize(comm);
    if (result)
        return result;
    cudaFree(comm->buffers);
    return ncclCommAbort(comm);
}

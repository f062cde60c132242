/*
 * libmuon: muond's training engine, for a model that the calling program computes.
 *
 * A program declares its tensors, gives the function that computes a micro-batch's loss and
 * gradients, and calls muon_run. The engine does all that muond does around its own model: it
 * shards the optimizer over the ranks of an MPI job, saves and restores, and serves muonctl. The
 * run ends on the same bits on any number of ranks, provided that the function's results depend on
 * nothing but the weights and the batch.
 *
 * The library never exits the process, except out of a hang, after `train.hang_seconds`. Later
 * releases may add functions and enumerators, and change none of these.
 */
#ifndef MUON_H
#define MUON_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct muon_model muon_model;
typedef struct muon_tensor muon_tensor; /* lives as long as its model */
typedef struct muon_batch muon_batch;   /* lives for one call of a muon_loss_function */

/* Parameters have one of the first three. */
typedef enum {
    MUON_FLOAT32,
    MUON_BFLOAT16,
    MUON_FLOAT16,
    MUON_FLOAT64,
    MUON_COMPLEX64,
    MUON_COMPLEX128,
    MUON_INT8,
    MUON_INT16,
    MUON_INT32,
    MUON_INT64,
    MUON_UINT8,
    MUON_BOOL
} muon_dtype;

/* What a tensor is. For a parameter this picks the optimizer, unless the config's groups do. */
typedef enum {
    MUON_MATRIX, /* Muon, with the first dimension as rows and all others as columns */
    MUON_STACK,  /* Muon, for each of the matrices along the first dimension, such as experts */
    MUON_TABLE,  /* AdamW: embeddings and heads */
    MUON_VECTOR, /* AdamW without weight decay: gains and biases */
    MUON_BUFFER  /* no parameter: it is saved and restored, and the program may change it */
} muon_role;

typedef enum { MUON_TRAINING, MUON_VALIDATION } muon_split;

/* Why the latest call on this thread that returned NULL or -1 failed. */
const char *muon_error(void);

/*
 * `device` is where all tensors and gradients lie: "cpu" or "cuda:N". `runtime` names whatever else
 * decides the bits of the program's results, such as its libraries' versions, and may be NULL. All
 * ranks must have the same, and a run warns when it changes. Returns NULL on failure.
 */
muon_model *muon_model_create(const char *device, const char *runtime);
void muon_model_destroy(muon_model *model);

/*
 * Declares a dense, row-major tensor. `data` stays the caller's, and must outlive muon_run. A new
 * run starts from its values, and from then on the engine keeps the current weights there.
 *
 * To tie two tensors, declare the same `data` under a second name: that returns the same handle.
 * Returns NULL on failure.
 */
muon_tensor *muon_model_add(muon_model *model, const char *name, muon_role role, muon_dtype dtype,
                            int dimensions, const int64_t *shape, void *data);

/* Adds a parameter to the config's `train.freeze`: it is saved and restored, and not trained. */
void muon_tensor_freeze(muon_tensor *tensor);

/*
 * Returns the mean loss of a batch's samples. In training it also sets the gradients. It is called
 * on the thread of muon_run, and must not change a parameter. On a GPU the weights are ready when
 * it is called, and its own work must be complete when it returns.
 */
typedef double muon_loss_function(muon_batch *batch, void *context);

/* The split's samples are numbered from 0. Validation is optional. Returns 0, or -1 on failure. */
int muon_model_set_loss(muon_model *model, muon_split split, int64_t samples,
                        muon_loss_function *function, void *context);

/*
 * Trains as muond would with this command line, and returns muond's exit status. It logs to the
 * standard error stream. Afterwards the tensors hold the state of the last whole step, with the
 * tail average of the parameters if the run keeps one.
 *
 * While it runs it handles TERM, INT, HUP and USR1, and then it gives the handlers back. Under a
 * launcher it joins the MPI job, and leaves that when the process exits. A process may make any
 * number of runs, one after another.
 */
int muon_run(muon_model *model, int argc, char *const *argv);

typedef enum {
    MUON_BATCH_SIZE,    /* how many samples it has; at least 1 */
    MUON_BATCH_SEED,    /* for its random numbers, below 2^63; the same on whichever rank */
    MUON_BATCH_THREADS, /* to compute with: `train.threads` or else 1, whatever the rank count */
    MUON_BATCH_DTYPE    /* `train.dtype`, as a muon_dtype */
} muon_batch_property;

/* Returns -1 for a property that this release does not know. */
int64_t muon_batch_get(const muon_batch *batch, muon_batch_property property);

/* The numbers of its samples, in host memory. */
const int64_t *muon_batch_indices(const muon_batch *batch);

/* The gradients must be those of the mean loss times this. */
double muon_batch_scale(const muon_batch *batch);

/*
 * `gradient` has the tensor's dtype and shape. It stays the caller's, and must not change before
 * the next call of a loss function, or the end of muon_run. A gradient that is not set is zero.
 */
void muon_batch_set_gradient(muon_batch *batch, const muon_tensor *tensor, const void *gradient);

/* Ends the run on all ranks once the function returns. They save the last whole step. */
void muon_batch_fail(muon_batch *batch, const char *reason);

/* Returns host memory for the tensor's values, or NULL to leave the tensor out. */
typedef void *muon_place_function(const char *name, muon_dtype dtype, int dimensions,
                                  const int64_t *shape, void *context);

/*
 * Reads the parameters, in float32, and the buffers of any checkpoint of muond or of this library.
 * `path` is a checkpoint, or a run's folder for its newest. A parameter that has a tail average
 * gives that. Returns 0, or -1 on failure.
 */
int muon_load(const char *path, muon_place_function *place, void *context);

#ifdef __cplusplus
}
#endif

#endif

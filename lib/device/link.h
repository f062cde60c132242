/*
 * A direct path between the devices of a job's ranks, such as NCCL. comm/ sets it up and drives it.
 * Like any queued work, a transfer that fails shows at the device's next `finish`.
 */
#pragma once

#include "device/device.h"

/* Device memory to send or fill. Between two ranks, sends and receives pair up in their order. */
typedef struct {
    int peer;
    bool sends;
    void *data;
    int64_t bytes;
} mu_transfer;

/* Exchanges on different channels may be in flight together. */
typedef enum { MU_CHANNEL_WEIGHTS, MU_CHANNEL_GRADIENTS, MU_CHANNELS } mu_channel;

/* One rank makes it, and all need it to join. */
typedef struct {
    int64_t words[16];
} mu_link_ticket;

/* How a rank whose device has failed releases those that wait for it, without the link. */
typedef struct {
    void (*raise)(void *context, const mu_error *cause);
    bool (*heard)(void *context, mu_error *cause);
    void *context;
} mu_link_alarm;

struct mu_link_ops {
    const char *name;
    bool (*invite)(mu_link_ticket *ticket, mu_error *error);

    /* All ranks join together, and leave together. `leave` also follows a `join` that failed. */
    bool (*join)(mu_device *device, const mu_link_ticket *ticket, int rank, int ranks,
                 mu_link_alarm alarm, mu_error *error);
    void (*leave)(mu_device *device);

    /*
     * The transfers follow the work queued before `start` and the channel's earlier transfers, and
     * precede the work queued after the channel's next `wait`.
     */
    void (*start)(mu_device *device, mu_channel channel, const mu_transfer *transfers, int count);
    void (*wait)(mu_device *device, mu_channel channel);
};

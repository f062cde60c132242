/*
 * The simulated driver: how it starts, and which cards a process sees under which numbers.
 *
 * As in CUDA, the first call decides whether it starts, for the rest of the process's life. Cards
 * are numbered by speed unless CUDA_DEVICE_ORDER says otherwise, and the fastest here is the last
 * on the bus.
 */
#include "sim/sim.h"

#include <stdio.h>
#include <string.h>

static int selected;
static _Thread_local bool has_selected;

/* The card, or slice of one, that has a number before CUDA_VISIBLE_DEVICES applies; or -1. */
static int card_numbered(long number)
{
    /* A cgroup per task, as under Slurm's --gpus-per-task=1. */
    if (sim_injects("isolated"))
        return number == 0 ? (int)sim_setting("OMPI_COMM_WORLD_RANK", 0) : -1;
    int64_t cards = sim_setting("MUOND_SIM_GPUS", 4);
    const char *order = getenv("CUDA_DEVICE_ORDER");
    if (number < 0 || number >= cards)
        return -1;
    return (int)(order && strcmp(order, "PCI_BUS_ID") == 0 ? number : cards - 1 - number);
}

/* The card behind a number of this process, or -1. */
static int visible_card(int number)
{
    const char *list = getenv("CUDA_VISIBLE_DEVICES");
    if (!list)
        return card_numbered(number);
    for (char *end;; list = end + (*end == ',')) {
        int card = card_numbered(strtol(list, &end, 10));
        if (end == list || card < 0)
            return -1;
        if (number-- == 0)
            return card;
    }
}

static int bus_of(int card)
{
    return card / (int)sim_setting("MUOND_SIM_SLICES", 1);
}

bool sim_has_selected(void)
{
    return has_selected;
}

int sim_selected_bus(void)
{
    return bus_of(visible_card(selected));
}

bool sim_can_reach(int bus)
{
    return !sim_injects("isolated") || bus == sim_selected_bus();
}

static cudaError_t start_driver(void)
{
    static bool tried;
    static cudaError_t result;
    if (!tried)
        result = sim_injects("late")                            ? cudaErrorSystemNotReady
                 : sim_injects("mismatch")                      ? cudaErrorSystemDriverMismatch
                 : sim_injects("absent") || visible_card(0) < 0 ? cudaErrorNoDevice
                                                                : cudaSuccess;
    tried = true;
    return result;
}

static cudaError_t check_number(int device)
{
    if (!start_driver() && visible_card(device) < 0)
        return sim_refuse(cudaErrorInvalidDevice, "there is no card %d", device);
    return start_driver();
}

cudaError_t cudaDriverGetVersion(int *driverVersion)
{
    *driverVersion = CUDART_VERSION;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int *count)
{
    for (*count = 0; !start_driver() && visible_card(*count) >= 0;)
        ++*count;
    return start_driver();
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *prop, int device)
{
    cudaError_t result = check_number(device);
    if (result)
        return result;
    *prop = (struct cudaDeviceProp){
        .name = "simulator", .major = sim_injects("old") ? 7 : 9, .multiProcessorCount = 1};
    prop->pciBusID = bus_of(visible_card(device));
    snprintf(prop->uuid.bytes, sizeof prop->uuid.bytes, "card %d", visible_card(device) % 1000);
    return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char *pciBusId, int len, int device)
{
    cudaError_t result = check_number(device);
    if (!result)
        snprintf(pciBusId, (size_t)len, "0000:%02X:00.0", bus_of(visible_card(device)));
    return result;
}

cudaError_t cudaSetDevice(int device)
{
    cudaError_t result = check_number(device);
    if (result)
        return result;
    selected = device;
    has_selected = true;
    return sim_status();
}

cudaError_t cudaGetDevice(int *device)
{
    *device = selected;
    return sim_status();
}

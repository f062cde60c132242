#include "shard/pass.h"

void mu_pass_begin_layer(mu_layout *layout, int count, mu_tying first)
{
    enum { FIRST_SLOT, ODD_SLOT, EVEN_SLOT, LAST_SLOT };
    int index = layout->layer_count, slot = index % 2 ? ODD_SLOT : EVEN_SLOT;
    if (index == 0)
        slot = FIRST_SLOT;
    else if (index == count - 1) /* it reuses the first layer's, unless they are in use together */
        slot = first == MU_TIED || count == 2 ? LAST_SLOT : FIRST_SLOT;
    mu_layout_begin_layer(layout, slot, index == 0 ? first : MU_UNTIED);
}

static const mu_layout *layout_of(const mu_pass *pass)
{
    return pass->weights->whole.layout;
}

static int last_layer(const mu_pass *pass)
{
    return layout_of(pass)->layer_count - 1;
}

static bool computes(const mu_pass *pass)
{
    return pass->batch.samples > 0;
}

static mu_layer without_weights(const mu_pass *pass, int index)
{
    mu_layer layer = {.index = index,
                      .batch = &pass->batch,
                      .is_lowest = index == mu_layout_lowest_trained(layout_of(pass))};
    if (pass->gradients)
        layer.own.gradients = mu_gradients_scratch(pass->gradients, index);
    return layer;
}

/* Waits for a layer's weights, and starts the all-gather of the `next` layer's. */
static mu_layer with_weights(const mu_pass *pass, int index, int next)
{
    mu_layer layer = without_weights(pass, index);
    layer.own.weights = mu_weights_all_gather(pass->weights, index, next);
    if (!pass->checksum_only) /* a check reads the weights themselves, and no packed copy */
        layer.own.version = mu_weights_version(pass->weights, index);
    return layer;
}

/* Each part has positions of its own, so that no two values can trade places unseen. */
static void add_to_checksum(const mu_pass *pass, int part, mu_buffer values, int64_t count)
{
    const uint64_t positions = 1ULL << 44;
    mu_device *device = pass->weights->sharding->device;
    if (computes(pass) && pass->checksum)
        device->ops->checksum(device, pass->checksum, values.data, (uint64_t)part * positions,
                              count);
}

static void reduce_scatter(const mu_pass *pass, int index)
{
    int64_t size = layout_of(pass)->layers[index].gradient_size;
    if (size == 0)
        return;
    add_to_checksum(pass, index, mu_gradients_scratch(pass->gradients, index), size);
    if (!pass->checksum_only)
        mu_gradients_reduce_scatter(pass->gradients, index);
}

static void forward(const mu_pass *pass)
{
    for (int index = 0; index < last_layer(pass); index++) {
        mu_layer layer = with_weights(pass, index, index + 1);
        if (computes(pass))
            pass->layers->ops->forward(pass->layers, &layer);
    }
}

static void loss(const mu_pass *pass)
{
    mu_layer layer = with_weights(pass, last_layer(pass), MU_NO_LAYER);
    if (layout_of(pass)->layers[0].tied == MU_TIED)
        layer.tied = with_weights(pass, 0, MU_NO_LAYER).own;
    if (computes(pass))
        pass->layers->ops->loss(pass->layers, &layer);
}

static void recompute(const mu_pass *pass, mu_layer layer)
{
    layer.recomputing = true;
    if (computes(pass) && pass->layers->recompute && layer.index < last_layer(pass) - 1)
        pass->layers->ops->forward(pass->layers, &layer);
}

static void backward(const mu_pass *pass)
{
    int lowest = mu_layout_lowest_trained(layout_of(pass));
    int first_with_weights = lowest == 0 && pass->layers->starts_with_lookup ? 1 : lowest;
    reduce_scatter(pass, last_layer(pass));
    for (int index = last_layer(pass) - 1; index >= lowest; index--) {
        mu_layer layer = without_weights(pass, index);
        if (index >= first_with_weights) {
            layer = with_weights(pass, index, index > first_with_weights ? index - 1 : MU_NO_LAYER);
            recompute(pass, layer);
        }
        if (computes(pass))
            pass->layers->ops->backward(pass->layers, &layer);
        reduce_scatter(pass, index);
    }
}

void mu_pass_queue(const mu_pass *pass)
{
    forward(pass);
    loss(pass);
    if (pass->gradients)
        backward(pass);
    add_to_checksum(pass, last_layer(pass) + 1, pass->layers->losses,
                    pass->batch.samples * pass->layers->losses_per_sample);
}

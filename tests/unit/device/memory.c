#include "device/memory.h"

#include "device/open.h"
#include "device/test_case.h"

enum { UNIT = MU_DEVICE_ALIGNMENT, PHASES = 3, PER_PHASE = 2 };

static const int64_t units[PHASES][PER_PHASE] = {{1, 2}, {4, 3}, {5, 1}};

/* Around each phase, and of another kind within it, are buffers that last. */
typedef struct {
    char *lasting[PHASES + 1], *activations[PHASES], *of_phase[PHASES][PER_PHASE];
} buffers;

static buffers take(mu_memory *memory)
{
    buffers b;
    for (int phase = 0; phase < PHASES; phase++) {
        b.lasting[phase] = mu_memory_take_bytes(memory, MU_MEMORY_WORKSPACE, UNIT);
        mu_memory_begin_phase(memory);
        b.activations[phase] = mu_memory_take_bytes(memory, MU_MEMORY_ACTIVATIONS, UNIT);
        for (int i = 0; i < PER_PHASE; i++)
            b.of_phase[phase][i] =
                mu_memory_take_bytes(memory, MU_MEMORY_WORKSPACE, units[phase][i] * UNIT);
        mu_memory_end_phase(memory);
    }
    b.lasting[PHASES] = mu_memory_take_bytes(memory, MU_MEMORY_WORKSPACE, UNIT);
    return b;
}

static void only_the_largest_phase_counts(void **state)
{
    mu_memory memory = {0};
    take(&memory);
    assert_int_equal(memory.taken[MU_MEMORY_WORKSPACE], (PHASES + 1 + 4 + 3) * UNIT);
    assert_int_equal(memory.taken[MU_MEMORY_ACTIVATIONS], PHASES * UNIT);
}

static void assert_filled(const char *bytes, int value, int64_t count)
{
    for (int64_t i = 0; i < count; i++)
        assert_int_equal(bytes[i], value);
}

static void a_phase_overwrites_only_other_phases(void **state)
{
    mu_error error;
    mu_memory memory = {.device = mu_device_open("cpu", 0, 1, &error)};
    assert_non_null(memory.device);
    take(&memory);
    assert_true(mu_memory_allocate(&memory, &error));
    buffers b = take(&memory);
    assert_int_equal(memory.taken[MU_MEMORY_WORKSPACE], memory.sizes[MU_MEMORY_WORKSPACE]);

    for (int i = 0; i <= PHASES; i++)
        memset(b.lasting[i], 10 + i, UNIT);
    for (int phase = 0; phase < PHASES; phase++) {
        for (int i = 0; i < PER_PHASE; i++)
            memset(b.of_phase[phase][i], 1 + i, (size_t)(units[phase][i] * UNIT));
        for (int i = 0; i < PER_PHASE; i++)
            assert_filled(b.of_phase[phase][i], 1 + i, units[phase][i] * UNIT);
    }
    for (int i = 0; i <= PHASES; i++)
        assert_filled(b.lasting[i], 10 + i, UNIT);
    mu_memory_release(&memory);
    mu_device_close(memory.device);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(only_the_largest_phase_counts),
        cmocka_unit_test(a_phase_overwrites_only_other_phases),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

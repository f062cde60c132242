/*
 * libFuzzer's entry points. Changing bytes at random seldom leaves JSON valid, so most changes to
 * an input that is JSON are made to its tree, and reach the code behind the parser.
 */
#include "base/json.h"
#include "target.h"

#include <string.h>

int LLVMFuzzerInitialize(int *argc, char ***argv);
int LLVMFuzzerTestOneInput(const uint8_t *input, size_t size);
size_t LLVMFuzzerCustomMutator(uint8_t *input, size_t size, size_t capacity, unsigned seed);
size_t LLVMFuzzerMutate(uint8_t *input, size_t size, size_t capacity);

int LLVMFuzzerInitialize(int *argc, char ***argv)
{
    enter_scratch();
    target_prepare();
    return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *input, size_t size)
{
    target_accepts((const char *)input, (int64_t)size);
    return 0;
}

static size_t below(unsigned *seed, size_t count)
{
    return (size_t)rand_r(seed) % count;
}

/* A member of an object, or an item of an array. */
typedef struct {
    json_t *parent, *value;
    const char *key;
    size_t index;
} place;

static size_t size_of(const json_t *value)
{
    return json_object_size(value) + json_array_size(value);
}

static place pick_place(json_t *root, unsigned *seed)
{
    place p = {.value = root};
    do {
        p = (place){p.value, .index = below(seed, size_of(p.value))};
        void *member = json_object_iter(p.parent);
        for (size_t i = 0; member && i < p.index; i++)
            member = json_object_iter_next(p.parent, member);
        p.key = json_object_iter_key(member);
        p.value = member ? json_object_iter_value(member) : json_array_get(p.parent, p.index);
    } while (size_of(p.value) > 0 && below(seed, 6) > 0);
    return p;
}

static json_t *pick_value(json_t *root, const json_t *old, unsigned *seed)
{
    static const char *const extremes[] = {"null", "true",   "[]",    "{}",   "\"\"", "\"../x\"",
                                           "0.5",  "1e-320", "1e308", "-0.0", "-1",   "1e12"};
    if (below(seed, 4) == 0)
        return json_deep_copy(pick_place(root, seed).value);
    if (json_is_number(old) && below(seed, 4) > 0)
        return json_integer((json_int_t)(((uint64_t)1 << below(seed, 64)) - below(seed, 2)));
    if (json_is_string(old) && below(seed, 4) > 0) {
        mu_text text = mu_text_of("%s", json_string_value(old));
        size_t length = LLVMFuzzerMutate((uint8_t *)text.text, strlen(text.text), 200);
        text.text[length] = '\0';
        return mu_json_text(text.text);
    }
    return json_loads(extremes[below(seed, MU_COUNT(extremes))], JSON_DECODE_ANY, NULL);
}

static void mutate_tree(json_t *root, unsigned *seed)
{
    place p = pick_place(root, seed);
    size_t choice = below(seed, 8);
    if (choice == 0 && p.key)
        json_object_del(p.parent, p.key);
    else if (choice == 0)
        json_array_remove(p.parent, p.index);
    else if (p.key)
        json_object_set_new(p.parent, choice == 1 ? pick_place(root, seed).key : p.key,
                            pick_value(root, p.value, seed));
    else if (choice == 1)
        json_array_append_new(p.parent, pick_value(root, p.value, seed));
    else
        json_array_set_new(p.parent, p.index, pick_value(root, p.value, seed));
}

size_t LLVMFuzzerCustomMutator(uint8_t *input, size_t size, size_t capacity, unsigned seed)
{
    json_t *root = below(&seed, 4) > 0 ? json_loadb((char *)input, size, 0, NULL) : NULL;
    size_t length = 0;
    if (size_of(root) > 0) {
        mutate_tree(root, &seed);
        length = json_dumpb(root, (char *)input, capacity, JSON_COMPACT);
    }
    json_decref(root);
    return length > 0 && length <= capacity ? length : LLVMFuzzerMutate(input, size, capacity);
}

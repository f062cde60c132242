/* A block is a rectangle within a row-major array. */
#pragma once

#include "device/cpu/vector.h"

typedef struct {
    mu_buffer corner;
    int64_t stride, rows, columns;
} block;

INLINE block block_within(block whole, mu_range rows, mu_range columns)
{
    return (block){.corner = mu_buffer_at(whole.corner, rows.first * whole.stride + columns.first),
                   .stride = whole.stride,
                   .rows = rows.count,
                   .columns = columns.count};
}

/* `rows` and `columns` are those of the matmul, so they are swapped if it is transposed. */
static inline block block_of(mu_matrix matrix, mu_range rows, mu_range columns)
{
    block whole = {.corner = matrix.buffer, .stride = matrix.stride};
    return matrix.transposed ? block_within(whole, columns, rows)
                             : block_within(whole, rows, columns);
}

/* Converts between any two dtypes. */
OUT_OF_LINE void copy_block(block to, block from)
{
    for (int64_t row = 0; row < from.rows; row++)
        copy_row(mu_buffer_at(to.corner, row * to.stride),
                 mu_buffer_at(from.corner, row * from.stride), from.columns);
}

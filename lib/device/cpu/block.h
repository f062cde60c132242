/* Rectangles of row-major arrays, and copies between them in any dtypes. */
#pragma once

#include "device/cpu/vector.h"

typedef struct {
    mu_buffer corner;
    int64_t stride, rows, columns;
} block;

INLINE block block_within(block whole, mu_range rows, mu_range columns)
{
    return (block){mu_buffer_at(whole.corner, rows.first * whole.stride + columns.first),
                   whole.stride, rows.count, columns.count};
}

static inline void copy_block(block to, block from)
{
    for (int64_t row = 0; row < from.rows; row++)
        copy_row(mu_buffer_at(to.corner, row * to.stride),
                 mu_buffer_at(from.corner, row * from.stride), from.columns);
}

INLINE void transpose_square(block to, block from, int64_t top, int64_t left, int64_t height,
                             int64_t width)
{
    vector square[LANES];
    UNROLLED
    for (int i = 0; i < LANES; i++)
        square[i] =
            i < height ? load(from.corner, (top + i) * from.stride + left, width) : splat(0);
    transpose(square);
    UNROLLED
    for (int i = 0; i < LANES; i++) {
        if (i < width)
            store(to.corner, (left + i) * to.stride + top, height, square[i]);
    }
}

static inline void transpose_block(block to, block from)
{
    EACH_VECTOR (top, height, from.rows) {
        EACH_VECTOR (left, width, from.columns) {
            if (height == LANES && width == LANES)
                transpose_square(to, from, top, left, LANES, LANES);
            else
                transpose_square(to, from, top, left, height, width);
        }
    }
}

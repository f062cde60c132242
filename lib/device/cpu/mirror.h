/* Completes a symmetric matrix from its lower triangle, a square of vectors at a time. */
#pragma once

#include "device/cpu/block.h"

/* LANES by LANES. On the diagonal `from` is `to`, and keeps its lower half. */
INLINE void mirror_square(block to, block from)
{
    vector square[LANES];
    UNROLLED
    for (int64_t i = 0; i < LANES; i++)
        square[i] = load_whole(from.corner, i * from.stride);
    transpose(square);
    UNROLLED
    for (int64_t i = 0; i < LANES; i++) {
        if (to.corner.data == from.corner.data)
            square[i] = choose(lane_numbers() > (float)i, square[i],
                               load_whole(from.corner, i * from.stride));
        store_whole(to.corner, i * to.stride, square[i]);
    }
}

/* The same for any size. */
OUT_OF_LINE void mirror_edge(block to, block from)
{
    for (int64_t i = 0; i < from.rows; i++) {
        for (int64_t j = 0; j < (to.corner.data == from.corner.data ? i : from.columns); j++)
            memcpy(mu_buffer_at(to.corner, j * to.stride + i).data,
                   mu_buffer_at(from.corner, i * from.stride + j).data,
                   (size_t)mu_dtype_size(to.corner.dtype));
    }
}

/* Copies the part of the lower triangle in these rows and columns, which begin at whole vectors. */
static void mirror(mu_buffer matrix, int64_t stride, mu_range rows, mu_range columns)
{
    block whole = {.corner = matrix, .stride = stride};
    EACH_VECTOR (left, width, columns.count) {
        EACH_VECTOR (top, height, rows.count) {
            mu_range down = {rows.first + top, height}, across = {columns.first + left, width};
            if (down.first < across.first)
                continue;
            if (height == LANES && width == LANES)
                FOR_DTYPE(whole.corner.dtype, mirror_square(block_within(whole, across, down),
                                                            block_within(whole, down, across)));
            else
                mirror_edge(block_within(whole, across, down), block_within(whole, down, across));
        }
    }
}

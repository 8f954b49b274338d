// One thread's matrix product, for operands that lie by rows or by columns. A block of the right one is copied into
// panels that stay in the second cache, and the left one passes by them, a few rows at a time.
#include <string.h>

#include "vector.h"

#define TILE_ROWS (LANES == 16 ? 12 : 6)  // a tile's sums fill the registers
#define TILE_COLUMNS (2 * LANES)
#define BLOCK_ROWS 1020
#define BLOCK_COLUMNS 96
#define BLOCK_DEPTH 640
#define PARTS(size, part) (((size) + (part) - 1) / (part))
#define APART static __attribute__((noinline, noclone))  // compiled once, which halves the time to build

typedef struct {
    float *at;
    int64_t down, across;  // strides, of which one is 1
} Matrix;

INLINE Matrix from(Matrix m, int64_t row, int64_t column) {
    return (Matrix){m.at + row * m.down + column * m.across, m.down, m.across};
}

INLINE Matrix transposed(Matrix m) { return (Matrix){m.at, m.across, m.down}; }

// The size of each of `parts` equal parts, in whole units.
INLINE int64_t share(int64_t size, int64_t parts, int64_t unit) { return PARTS(PARTS(size, parts), unit) * unit; }

// With no edges to mind and no caller around it, the compiler keeps the sums in registers.
APART void whole_tile(float *result, int64_t stride, const float *left, int64_t down, int64_t across,
                      const vec *panel, int64_t rows, int64_t depth, int add) {
    vec sums[TILE_ROWS][2] = {};
    int64_t row[TILE_ROWS];
    UNROLLED for (int i = 0; i < TILE_ROWS; i++) {
        row[i] = MIN(i, rows - 1) * down;
        __builtin_prefetch(result + i * stride, 1), __builtin_prefetch(result + i * stride + TILE_COLUMNS - 1, 1);
    }
    do {
        UNROLLED for (int i = 0; i < TILE_ROWS; i++)
            sums[i][0] += left[row[i]] * panel[0], sums[i][1] += left[row[i]] * panel[1];
        left += across, panel += 2;
    } while (--depth);
    UNROLLED for (int i = 0; i < TILE_ROWS; i++)
        UNROLLED for (int v = 0; v < 2; v++) {
            vec *own = (vec *)(result + i * stride) + v;
            if (add) *own += sums[i][v];
            else *own = sums[i][v];
        }
}

INLINE void tile(Matrix result, Matrix left, const float *panel, int64_t rows, int64_t columns, int64_t depth,
                 int add) {
    float edge[TILE_ROWS][TILE_COLUMNS];
    int whole = rows >= TILE_ROWS && columns >= TILE_COLUMNS;
    whole_tile(whole ? result.at : *edge, whole ? result.down : TILE_COLUMNS, left.at, left.down, left.across,
               (const vec *)panel, rows, depth, whole && add);
    for (int64_t i = 0; !whole && i < MIN(rows, TILE_ROWS); i++)
        for (int64_t j = 0; j < MIN(columns, TILE_COLUMNS); j++) {
            float *own = result.at + i * result.down + j;
            *own = add ? *own + edge[i][j] : edge[i][j];
        }
}

typedef float eight __attribute__((vector_size(32), aligned(4), may_alias));
#ifdef __clang__
#define PICK(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define PICK(a, b, ...) __builtin_shuffle(a, b, (int32_t __attribute__((vector_size(32)))){__VA_ARGS__})
#endif

// Eight numbers each of `count` columns, into eight rows of a panel. Zeros stand for the other columns.
INLINE void turn_square(float *panel, const float *columns, int64_t stride, int64_t count) {
    eight a[8], b[8];
    UNROLLED for (int i = 0; i < 8; i++) a[i] = i < count ? *(const eight *)(columns + i * stride) : (eight){};
    UNROLLED for (int i = 0; i < 8; i += 2) {
        b[i] = PICK(a[i], a[i + 1], 0, 8, 1, 9, 4, 12, 5, 13);
        b[i + 1] = PICK(a[i], a[i + 1], 2, 10, 3, 11, 6, 14, 7, 15);
    }
    UNROLLED for (int i = 0; i < 4; i++) {
        int first = i / 2 * 4 + i % 2;
        a[2 * i] = PICK(b[first], b[first + 2], 0, 1, 8, 9, 4, 5, 12, 13);
        a[2 * i + 1] = PICK(b[first], b[first + 2], 2, 3, 10, 11, 6, 7, 14, 15);
    }
    UNROLLED for (int i = 0; i < 4; i++) {
        *(eight *)(panel + i * TILE_COLUMNS) = PICK(a[i], a[i + 4], 0, 1, 2, 3, 8, 9, 10, 11);
        *(eight *)(panel + (i + 4) * TILE_COLUMNS) = PICK(a[i], a[i + 4], 4, 5, 6, 7, 12, 13, 14, 15);
    }
}

// Into panels [columns / TILE_COLUMNS, depth, TILE_COLUMNS], the last of them padded with zeros.
APART void pack_right(float *restrict panels, Matrix right, int64_t depth, int64_t columns) {
    int64_t padded = share(columns, 1, TILE_COLUMNS), done_columns = padded, done_depth = depth;
#define PLACE(k, j) (panels + (j) / TILE_COLUMNS * TILE_COLUMNS * depth + (k) * TILE_COLUMNS + (j) % TILE_COLUMNS)
    if (right.across == 1) {
        done_columns = columns / TILE_COLUMNS * TILE_COLUMNS;
        for (int64_t k = 0; k < depth; k++)
            for (uint64_t j = 0; j < done_columns; j += TILE_COLUMNS) {
                __builtin_prefetch(from(right, k + 8, j).at);
                memcpy(PLACE(k, j), from(right, k, j).at, TILE_COLUMNS * sizeof(float));
            }
    } else {
        done_depth = depth / 8 * 8;
        for (uint64_t j = 0; j < padded; j += 8)
            for (int64_t k = 0; k < done_depth; k += 8)
                turn_square(PLACE(k, j), from(right, k, j).at, right.across, columns - j);
    }
    for (uint64_t j = 0; j < padded; j++)
        for (int64_t k = j < done_columns ? done_depth : 0; k < depth; k++)
            *PLACE(k, j) = j < columns ? *from(right, k, j).at : 0;
}

// A left operand that lies by columns, into strips [rows / TILE_ROWS, depth, TILE_ROWS].
APART void pack_left(float *restrict strips, Matrix left, int64_t rows, int64_t depth) {
    int64_t whole = rows / TILE_ROWS * TILE_ROWS;
    for (int64_t first = 0; first < depth; first += 8)
        for (int64_t i = 0; i < whole; i += TILE_ROWS)
            for (int64_t k = first; k < MIN(depth, first + 8); k++)
                memcpy(strips + i * depth + k * TILE_ROWS, from(left, i, k).at, TILE_ROWS * sizeof(float));
    for (int64_t i = whole; i < rows; i++)
        for (int64_t k = 0; k < depth; k++) strips[whole * depth + k * TILE_ROWS + i - whole] = *from(left, i, k).at;
}

// The block that is packed next. It is fetched a few cache lines at a time, while the present one is multiplied.
typedef struct {
    const float *run;
    int64_t stride, length, runs, done;
} Ahead;

INLINE Ahead ahead(Matrix m, int64_t rows, int64_t columns) {
    return m.across == 1 ? (Ahead){m.at, m.down, columns, rows} : (Ahead){m.at, m.across, rows, rows > 0 ? columns : 0};
}

INLINE void fetch(Ahead *next, int64_t lines) {
    for (; lines && next->runs > 0; lines--) {
        __builtin_prefetch(next->run + next->done, 0, 2);
        if ((next->done += 16) >= next->length) next->done = 0, next->run += next->stride, next->runs--;
    }
}

// result [rows, columns] = left [rows, depth] @ right [depth, columns], or +=. No size is 0.
APART void product(Matrix result, Matrix left, Matrix right, int64_t rows, int64_t columns, int64_t depth, int add) {
    static _Thread_local _Alignas(64) float scratch[BLOCK_DEPTH * (BLOCK_COLUMNS + BLOCK_ROWS)];
    float *panels = scratch, *strips = scratch + BLOCK_DEPTH * BLOCK_COLUMNS;
    int64_t block_rows = share(rows, PARTS(rows, BLOCK_ROWS), TILE_ROWS);
    int64_t block_depth = share(depth, PARTS(depth, BLOCK_DEPTH), 16);
    for (int64_t top = 0; top < rows; top += block_rows)
        for (int64_t k = 0; k < depth; k += block_depth) {
            int64_t height = MIN(block_rows, rows - top), deep = MIN(block_depth, depth - k);
            int64_t pace = PARTS(deep * TILE_COLUMNS / 16, PARTS(height, TILE_ROWS));
            if (left.across != 1) pack_left(strips, from(left, top, k), height, deep);
            for (int64_t first = 0, end; first < columns; first = end) {
                end = MIN(first + BLOCK_COLUMNS, columns);
                pack_right(panels, from(right, k, first), deep, end - first);
                Ahead next = end < columns
                    ? ahead(from(right, k, end), deep, MIN(BLOCK_COLUMNS, columns - end))
                    : ahead(from(right, k + deep, 0), MIN(deep, depth - k - deep), BLOCK_COLUMNS);
                for (int64_t i = 0; i < height; i += TILE_ROWS) {
                    Matrix own = left.across == 1 ? from(left, top + i, k) : (Matrix){strips + i * deep, 1, TILE_ROWS};
                    for (int64_t j = first; j < end; j += TILE_COLUMNS) {
                        fetch(&next, pace);
                        const float *panel = panels + (j - first) * deep;
                        tile(from(result, top + i, j), own, panel, height - i, end - j, deep, add || k);
                    }
                }
            }
        }
}

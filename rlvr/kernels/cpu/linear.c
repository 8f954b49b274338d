// y = x W^T for few rows of x. BLAS would first copy W into its own layout, which then costs more than the product.
// Here W is streamed from memory once, as it lies, against a transposed x that stays in the cache.
#include "vector.h"

#define PANEL (2 * LANES)              // rows of x that are multiplied at once
#define TILE (LANES == 16 ? 12 : 6)    // rows of W: with a panel's two vectors, their sums fill the registers
#define BLOCK 48                       // rows of W whose results are written together, in whole cache lines

const int64_t panel_rows = PANEL;

// Meanwhile it fetches the weights at `ahead`, `pace` bytes for each input.
INLINE void multiply(const float *weight, int64_t height, int64_t inputs, const vec *panel, int vectors,
                     vec results[TILE][2], const char *ahead, int64_t pace) {
    vec sums[TILE][2] = {};
    const float *row[TILE];
    UNROLLED for (int i = 0; i < TILE; i++) row[i] = weight + MIN(i, height - 1) * inputs;
    for (int64_t k = 0; k < inputs; k++) {
        __builtin_prefetch(ahead + k * pace);
        UNROLLED for (int i = 0; i < TILE; i++)
            UNROLLED for (int v = 0; v < vectors; v++) sums[i][v] += row[i][k] * panel[2 * k + v];
    }
    UNROLLED for (int i = 0; i < TILE; i++)
        UNROLLED for (int v = 0; v < vectors; v++) results[i][v] = sums[i][v];
}

// `panels` is scratch space [ceil(rows / PANEL), inputs, PANEL].
void linear(const float *x, const float *weight, float *y, float *panels, int64_t rows, int64_t inputs,
            int64_t outputs, int64_t threads) {
    int64_t count = (rows + PANEL - 1) / PANEL, pace = TILE * sizeof(float) / count;
#pragma omp parallel num_threads(threads)
    {
#pragma omp for collapse(2) schedule(static)
        for (int64_t p = 0; p < count; p++)
            for (int64_t start = 0; start < inputs; start += 64)
                for (int64_t j = 0, row = p * PANEL; j < PANEL; j++, row++)
                    for (int64_t k = start; k < MIN(inputs, start + 64); k++)
                        panels[(p * inputs + k) * PANEL + j] = row < rows ? x[row * inputs + k] : 0;

        vec results[count][BLOCK][2];
#pragma omp for schedule(static) nowait
        for (int64_t first = 0; first < outputs; first += BLOCK) {
            int64_t height = MIN(BLOCK, outputs - first);
            for (int64_t i = 0; i < height; i += TILE)
                for (int64_t p = 0; p < count; p++) {
                    const float *tile = weight + (first + i) * inputs;
                    const vec *panel = (vec *)panels + 2 * p * inputs;
                    const char *ahead = (char *)(tile + TILE * inputs) + p * inputs * pace;
                    if (rows - p * PANEL > LANES)
                        multiply(tile, height - i, inputs, panel, 2, results[p] + i, ahead, pace);
                    else
                        multiply(tile, height - i, inputs, panel, 1, results[p] + i, ahead, pace);
                }
            for (int64_t row = 0; row < rows; row++) {
                const float *column = (float *)results[row / PANEL] + row % PANEL;
                for (int64_t i = 0; i < height; i++) y[row * outputs + first + i] = column[i * PANEL];
            }
        }
    }
}

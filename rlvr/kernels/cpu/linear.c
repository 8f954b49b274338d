// y = prepare(x) W^T + bias + residual. BLAS would first copy W into its own layout, which for few rows of x costs more
// than the product. Here W is streamed from memory once, as it lies, against a rearranged x that stays in the cache.
//
// A vector holds two consecutive inputs of each of LANES / 2 rows of x, so that even eight rows fill the widest one.
#include <string.h>

#include "scalar.h"

#define PANEL LANES                  // rows of x that are multiplied at once, in two vectors
#define TILE (LANES == 16 ? 12 : 6)  // rows of W: with a panel's two vectors, their sums fill the registers
#define BLOCK 48                     // rows of W whose results are written together, in whole cache lines
#define CHUNK 128                    // rows of x that share a pass over W
#define PIECE 256                    // inputs that are prepared at once

typedef double pair __attribute__((aligned(4), may_alias));  // two floats, which are only ever moved
typedef double pairs __attribute__((vector_size(4 * LANES)));

const int64_t chunk_rows = CHUNK;

typedef struct {
    const float *x, *norm_weight;  // with a norm weight, x is normalised
    int64_t inputs, gated;         // if gated, a row of x is gate and up side by side, and SwiGLU is taken
    float eps;
} Input;

// Inputs `start` to `start + PIECE` of some rows, into their panel [pairs of inputs, PANEL]. Padding is zero.
static void pack(Input in, int64_t first_row, int64_t rows, int64_t start, pair *panel) {
    int64_t size = MIN(PIECE, in.inputs - start), used = rows > PANEL / 2 ? PANEL : PANEL / 2;
    for (int64_t j = 0; j < used; j++) {
        float piece[PIECE + 1];
        const float *row = in.x + (first_row + j) * in.inputs * (1 + in.gated), *x = row + start;
        if (j >= rows) {
            memset(piece, 0, sizeof piece);
        } else if (in.gated) {
            for (int64_t k = 0; k < size; k++) {
                float small = decay(-fabsf(x[k]));
                piece[k] = x[k] * (x[k] < 0 ? small : 1) / (1 + small) * x[in.inputs + k];
            }
        } else if (in.norm_weight) {
            float scale = inverse_rms(row, in.inputs, in.eps);
            for (int64_t k = 0; k < size; k++) piece[k] = x[k] * scale * in.norm_weight[start + k];
        } else {
            memcpy(piece, x, size * sizeof(float));
        }
        piece[size] = 0;
        for (int64_t k = 0; k < (size + 1) / 2; k++) panel[(start / 2 + k) * PANEL + j] = ((pair *)piece)[k];
    }
}

// Meanwhile it fetches the weights at `ahead`, `pace` bytes for each pair of inputs.
INLINE void multiply(const float *weight, int64_t height, int64_t inputs, const vec *panel, int vectors,
                     vec results[TILE][2], const char *ahead, int64_t pace) {
    vec sums[TILE][2] = {};
    const float *row[TILE];
    UNROLLED for (int i = 0; i < TILE; i++) row[i] = weight + MIN(i, height - 1) * inputs;
    for (int64_t k = 0; k + 1 < inputs; k += 2, ahead += pace) {
        __builtin_prefetch(ahead);
        if (TILE * sizeof(pair) > 64) __builtin_prefetch(ahead + pace / 2);
        UNROLLED for (int i = 0; i < TILE; i++) {
            vec both = (vec)(*(pair *)(row[i] + k) - (pairs){});
            UNROLLED for (int v = 0; v < vectors; v++) sums[i][v] += both * panel[k + v];
        }
    }
    UNROLLED for (int i = 0; i < TILE; i++)
        UNROLLED for (int v = 0; v < vectors; v++) results[i][v] = sums[i][v];
    if (inputs % 2)  // the last input's partner in the panel is zero
        for (int i = 0; i < TILE; i++)
            for (int v = 0; v < vectors; v++) results[i][v] += row[i][inputs - 1] * panel[inputs - 1 + v];
}

// `panels` is scratch space of CHUNK * (inputs + 1) floats. `bias` and `residual` may be null, and `residual` may be y.
void linear(const float *x, const float *norm_weight, const float *weight, const float *bias, const float *residual,
            float *y, pair *panels, int64_t all_rows, int64_t inputs, int64_t outputs, int64_t gated, float eps,
            int64_t threads) {
    Input in = {x, norm_weight, inputs, gated, eps};
    int64_t panel_pairs = (inputs + 1) / 2 * PANEL;
#pragma omp parallel num_threads(threads)
    for (int64_t first_row = 0; first_row < all_rows; first_row += CHUNK) {
        int64_t rows = MIN(CHUNK, all_rows - first_row), count = (rows + PANEL - 1) / PANEL;
        int64_t pace = TILE * sizeof(pair) / count;
        if (first_row) {
#pragma omp barrier
        }
#pragma omp for collapse(2) schedule(static)
        for (int64_t p = 0; p < count; p++)
            for (int64_t start = 0; start < inputs; start += PIECE)
                pack(in, first_row + p * PANEL, rows - p * PANEL, start, panels + p * panel_pairs);

        vec results[CHUNK / PANEL][BLOCK][2];
#pragma omp for schedule(static) nowait
        for (int64_t first = 0; first < outputs; first += BLOCK) {
            int64_t height = MIN(BLOCK, outputs - first);
            for (int64_t i = 0; i < height; i += TILE)
                for (int64_t p = 0; p < count; p++) {
                    const float *tile = weight + (first + i) * inputs;
                    const vec *panel = (vec *)(panels + p * panel_pairs);
                    const char *ahead = (char *)(tile + TILE * inputs) + p * (inputs / 2) * pace;
                    if (rows - p * PANEL > PANEL / 2)
                        multiply(tile, height - i, inputs, panel, 2, results[p] + i, ahead, pace);
                    else
                        multiply(tile, height - i, inputs, panel, 1, results[p] + i, ahead, pace);
                }
            for (int64_t row = 0; row < rows; row++) {
                const pair *column = (pair *)results[row / PANEL] + row % PANEL;
                int64_t at = (first_row + row) * outputs + first;
                float halves[2 * BLOCK], sums[BLOCK];
                for (int64_t i = 0; i < BLOCK; i++) ((pair *)halves)[i] = column[i * PANEL];
                for (int64_t i = 0; i < BLOCK; i++) sums[i] = halves[2 * i] + halves[2 * i + 1];
                if (bias)
                    for (int64_t i = 0; i < height; i++) sums[i] += bias[first + i];
                if (residual)
                    for (int64_t i = 0; i < height; i++) y[at + i] = residual[at + i] + sums[i];
                else
                    for (int64_t i = 0; i < height; i++) y[at + i] = sums[i];
            }
        }
    }
}

// What lies between a layer's matmuls, for one new token a row. DIM, the size of a head, is set when this is built.
#include <math.h>
#include <omp.h>
#include <string.h>

#include "vector.h"

// e^x for x <= 0, to a few parts in ten million. Unlike a call of expf, a loop over this is vectorised.
INLINE float decay(float x) {
    int32_t power = (int32_t)((x > -87.0f ? x : -87.0f) * 1.44269504f - 0.5f);
    float r = fmaf(power, -0.693147181f, x);
    float series = 1 + r * (1 + r * (0.49999994f + r * (0.166665211f + r * (0.0416683890f +
                   r * (0.00836871006f + r * 0.00138146130f)))));
    union { int32_t bits; float value; } scale = {(power + 127) << 23};
    return x < -87.0f ? 0 : series * scale.value;
}

INLINE float dot(const float *a, const float *b, int64_t size) {
    float sum = 0;
    for (int64_t i = 0; i < size; i++) sum += a[i] * b[i];
    return sum;
}

INLINE void normalise(const float *x, const float *norm_weight, float *normed, int64_t size, float eps) {
    float scale = 1 / sqrtf(dot(x, x, size) / size + eps);
    for (int64_t i = 0; i < size; i++) normed[i] = x[i] * scale * norm_weight[i];
}

// x [rows, hidden] += update, unless that is null, and normed = RMSNorm(x).
void add_norm(float *x, const float *update, const float *norm_weight, float *normed, int64_t rows, int64_t hidden,
              float eps) {
    if (update)
        for (int64_t i = 0; i < rows * hidden; i++) x[i] += update[i];
    for (int64_t row = 0; row < rows; row++) normalise(x + row * hidden, norm_weight, normed + row * hidden, hidden, eps);
}

// product [rows, mlp] = silu(gate) * up, from gate and up side by side.
void swiglu(const float *gate_up, float *restrict product, int64_t rows, int64_t mlp, int64_t threads) {
#pragma omp parallel for num_threads(threads)
    for (int64_t row = 0; row < rows; row++)
        for (int64_t i = 0; i < mlp; i++) {
            float gate = gate_up[2 * row * mlp + i], small = decay(-fabsf(gate));
            product[row * mlp + i] = gate * (gate < 0 ? small : 1) / (1 + small) * gate_up[(2 * row + 1) * mlp + i];
        }
}

// QK-norm if there is a norm weight, and then RoPE, in which component i pairs with component i + DIM / 2.
INLINE void rotate(const float *head, const float *norm_weight, const float *turn, float *restrict rotated, float eps) {
    float normed[DIM];
    if (norm_weight) normalise(head, norm_weight, normed, DIM, eps), head = normed;
    for (int i = 0, j = DIM / 2; i < DIM / 2; i++, j++) {
        rotated[i] = head[i] * turn[i] - head[j] * turn[j];
        rotated[j] = head[j] * turn[i] + head[i] * turn[j];
    }
}

typedef struct {
    float *keys, *values;  // [length, DIM]
    int64_t length;
} Span;

INLINE void attend_head(const float *query, const Span spans[2], float *restrict scores, float *restrict mixed) {
    int64_t count = 0;
    for (int s = 0; s < 2; s++)
        for (int64_t t = 0; t < spans[s].length; t++) {
            for (int i = 0; i < DIM; i += 16) __builtin_prefetch(spans[s].values + t * DIM + i);
            scores[count++] = dot(query, spans[s].keys + t * DIM, DIM);
        }
    float peak = scores[0], total = 0, sums[DIM] = {};
    for (int64_t t = 0; t < count; t++) peak = scores[t] > peak ? scores[t] : peak;
    for (int64_t t = 0; t < count; t++) total += scores[t] = decay((scores[t] - peak) / sqrtf(DIM));
    for (int s = 0; s < 2; scores += spans[s++].length)
        for (int64_t t = 0; t < spans[s].length; t++)
            for (int i = 0; i < DIM; i++) sums[i] += scores[t] * spans[s].values[t * DIM + i];
    for (int i = 0; i < DIM; i++) mixed[i] = sums[i] / total;
}

// Caches each live row's key and value, and attends over its group's prompt and its own suffix. An idle row gives
// zeros. The caches are one layer's, and `scratch` is [threads, prompt_span + suffix_span].
void attend(const float *qkv, const float *query_norm, const float *key_norm, const float *rotation,
            float *prompt_keys, float *prompt_values, float *suffix_keys, float *suffix_values,
            const _Bool *active, const int64_t *slot_of_row, const int64_t *prompt_length, const int64_t *length,
            float *scratch, float *mixed, int64_t rows, int64_t heads, int64_t kv_heads, int64_t group_size,
            int64_t prompt_span, int64_t suffix_span, float eps, int64_t threads) {
    int64_t fold = heads / kv_heads;
    // Rows are the inner loop, so that siblings find their prompt in the cache.
#pragma omp parallel for collapse(2) schedule(dynamic, 4) num_threads(threads)
    for (int64_t head = 0; head < kv_heads; head++)
        for (int64_t row = 0; row < rows; row++) {
            float *result = mixed + (row * heads + head * fold) * DIM, query[DIM];
            if (!active[row]) {
                for (int64_t i = 0; i < fold * DIM; i++) result[i] = 0;
                continue;
            }
            int64_t shared = (slot_of_row[row] / group_size * kv_heads + head) * prompt_span * DIM;
            int64_t own = (row * kv_heads + head) * suffix_span * DIM, newest = length[row] - 1;
            Span spans[2] = {{prompt_keys + shared, prompt_values + shared, prompt_length[row]},
                             {suffix_keys + own, suffix_values + own, length[row]}};
            const float *source = qkv + row * (heads + 2 * kv_heads) * DIM;
            const float *turn = rotation + (prompt_length[row] + newest) * DIM;
            rotate(source + (heads + head) * DIM, key_norm, turn, spans[1].keys + newest * DIM, eps);
            memcpy(spans[1].values + newest * DIM, source + (heads + kv_heads + head) * DIM, sizeof query);
            for (int64_t member = 0; member < fold; member++) {
                rotate(source + (head * fold + member) * DIM, query_norm, turn, query, eps);
                attend_head(query, spans, scratch + omp_get_thread_num() * (prompt_span + suffix_span),
                            result + member * DIM);
            }
        }
}

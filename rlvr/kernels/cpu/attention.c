// QK-norm, RoPE, the cache write and attention over a paged cache. DIM, the size of a head, is set when this is built.
#include <omp.h>
#include <string.h>

#include "scalar.h"

#define WIDTH MIN(LANES, DIM & -DIM)  // of the widest vector that a head is made of
#define PARTS (DIM / WIDTH)
#define QUERIES 3  // heads that read a key or a value together
#define STRIP 4    // keys, or parts of a value, that they take at once
#define AHEAD 8    // keys that are fetched before they are needed

typedef float part __attribute__((vector_size(4 * WIDTH), aligned(4), may_alias));
typedef float quad __attribute__((vector_size(16), aligned(4), may_alias));

// In RoPE, component i pairs with component i + DIM / 2.
INLINE void rotate(const float *head, const float *norm_weight, const float *turn, float *restrict rotated, float eps) {
    float normed[DIM];
    if (norm_weight) {
        float scale = inverse_rms(head, DIM, eps);
        for (int i = 0; i < DIM; i++) normed[i] = head[i] * scale * norm_weight[i];
        head = normed;
    }
    for (int i = 0, j = DIM / 2; i < DIM / 2; i++, j++) {
        rotated[i] = head[i] * turn[i] - head[j] * turn[j];
        rotated[j] = head[j] * turn[i] + head[i] * turn[j];
    }
}

INLINE void fetch(const float *head) {
    for (int i = 0; i < DIM; i += 16) __builtin_prefetch(head + i);
}

INLINE quad narrowed(part wide) {
    union { quad quads[(WIDTH + 3) / 4]; part whole; } both = {};
    both.whole = wide;
    UNROLLED for (int i = 1; i < WIDTH / 4; i++) both.quads[0] += both.quads[i];
    return both.quads[0];
}

// The sum of each of four vectors.
INLINE quad totals(const part sums[STRIP]) {
    quad a = narrowed(sums[0]), b = narrowed(sums[1]), c = narrowed(sums[2]), d = narrowed(sums[3]);
    quad ab = (quad){a[0], b[0], a[1], b[1]} + (quad){a[2], b[2], a[3], b[3]};
    quad cd = (quad){c[0], d[0], c[1], d[1]} + (quad){c[2], d[2], c[3], d[3]};
    return (quad){ab[0], ab[1], cd[0], cd[1]} + (quad){ab[2], ab[3], cd[2], cd[3]};
}

// `at` says where each of the `count` positions lies among the keys and the values, and then repeats the last.
// `scores` is scratch space for each query's, `pitch` apart.
INLINE void attend_heads(const part query[][PARTS], int queries, const float *keys, const float *values,
                         const int64_t *at, int64_t count, float *restrict scores, int64_t pitch, float *mixed) {
    for (int64_t t = 0; t < count; t += STRIP) {
        part sums[QUERIES][STRIP] = {};
        UNROLLED for (int j = 0; j < STRIP; j++) fetch(keys + at[t + AHEAD + j]), fetch(values + at[t + j]);
        _Pragma("GCC unroll 1") for (int i = 0; i < PARTS; i++)
            UNROLLED for (int j = 0; j < STRIP; j++)
                UNROLLED for (int q = 0; q < queries; q++) sums[q][j] += query[q][i] * ((part *)(keys + at[t + j]))[i];
        UNROLLED for (int q = 0; q < queries; q++) *(quad *)(scores + q * pitch + t) = totals(sums[q]);
    }
    float scale[QUERIES];
    for (int q = 0; q < queries; q++) {
        float *own = scores + q * pitch, peak = largest(own, count), total = 0;
        for (int64_t t = 0; t < count; t++) total += own[t] = decay((own[t] - peak) * (1 / sqrtf(DIM)));
        scale[q] = 1 / total;
    }
    UNROLLED for (int first = 0; first < PARTS; first += STRIP) {
        part sums[QUERIES][STRIP] = {};
        for (int64_t t = 0; t < count; t++)
            UNROLLED for (int i = 0; i < MIN(STRIP, PARTS - first); i++)
                UNROLLED for (int q = 0; q < queries; q++)
                    sums[q][i] += scores[q * pitch + t] * ((part *)(values + at[t]))[first + i];
        UNROLLED for (int q = 0; q < queries; q++)
            UNROLLED for (int i = 0; i < MIN(STRIP, PARTS - first); i++)
                ((part *)(mixed + q * DIM))[first + i] = sums[q][i] * scale[q];
    }
}

// `cache` is one layer's [2, entries, kv_heads, DIM], and `scratch` is [threads, 3, span + 16].
// Padding gives zeros.
void attend(const float *qkv, const float *query_norm, const float *key_norm, const float *rotation, float *cache,
            float *mixed, int64_t entries, int64_t heads, int64_t kv_heads, float eps,
            const int64_t *table, const int64_t *slots, const int64_t *starts, const int64_t *counts, int64_t *scratch,
            int64_t tiles, int64_t width, int64_t table_width, int64_t block_size, int64_t span, int64_t threads) {
    int64_t fold = heads / kv_heads, entry = kv_heads * DIM, qkv_width = (heads + 2 * kv_heads) * DIM;
    float *keys = cache, *values = cache + entries * entry;
#pragma omp parallel num_threads(threads)
    {
#pragma omp for collapse(2) schedule(static)
        for (int64_t token = 0; token < tiles * width; token++)
            for (int64_t head = 0; head < kv_heads; head++) {
                int64_t tile = token / width, position = starts[tile] + token % width;
                if (token % width >= counts[tile]) continue;
                int64_t block = table[slots[tile] * table_width + position / block_size];
                int64_t own = (block * block_size + position % block_size) * entry + head * DIM;
                const float *key = qkv + token * qkv_width + (heads + head) * DIM;
                rotate(key, key_norm, rotation + position * DIM, keys + own, eps);
                memcpy(values + own, key + entry, DIM * sizeof(float));
            }

        int64_t pitch = span + 16, *at = scratch + 3 * pitch * omp_get_thread_num();
        float *scores = (float *)(at + pitch);
        // A thread takes all of a token's heads if it can, since they lie side by side in memory.
#pragma omp for collapse(2) schedule(dynamic, tiles * width < threads ? 1 : kv_heads) nowait
        for (int64_t token = 0; token < tiles * width; token++)
            for (int64_t head = 0; head < kv_heads; head++) {
                int64_t tile = token / width, position = starts[tile] + token % width;
                float *result = mixed + (token * heads + head * fold) * DIM;
                if (token % width >= counts[tile]) {
                    memset(result, 0, fold * DIM * sizeof(float));
                    continue;
                }
                const int64_t *block = table + slots[tile] * table_width;
                for (int64_t t = 0; t <= position; block++)
                    for (int64_t i = 0; i < block_size && t <= position; i++)
                        at[t++] = (*block * block_size + i) * entry + head * DIM;
                for (int i = 1; i <= AHEAD + STRIP; i++) at[position + i] = at[position];
                for (int64_t member = 0; member < fold; member += QUERIES, result += QUERIES * DIM) {
                    part query[QUERIES][PARTS];
                    int queries = MIN(QUERIES, fold - member);
                    const float *source = qkv + token * qkv_width + (head * fold + member) * DIM;
                    for (int q = 0; q < queries; q++)
                        rotate(source + q * DIM, query_norm, rotation + position * DIM, (float *)query[q], eps);
                    UNROLLED for (int n = 1; n <= QUERIES; n++)  // compiled for each number
                        if (n == queries) attend_heads(query, n, keys, values, at, position + 1, scores, pitch, result);
                }
            }
    }
}

// QK-norm, RoPE, the cache write and attention over a paged cache. DIM, the size of a head, is set when this is built.
#include <omp.h>
#include <string.h>

#include "scalar.h"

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

// `at` says where each of the `count` positions lies among the keys and the values.
INLINE void attend_head(const float *query, const float *keys, const float *values, const int64_t *at, int64_t count,
                        int is_first, float *restrict scores, float *restrict mixed) {
    for (int64_t t = 0; t < count; t++) {
        if (is_first) fetch(keys + at[MIN(t + 8, count - 1)]), fetch(values + at[t]);
        scores[t] = dot(query, keys + at[t], DIM);
    }
    float peak = largest(scores, count), total = 0, sums[DIM] = {};
    for (int64_t t = 0; t < count; t++) total += scores[t] = decay((scores[t] - peak) * (1 / sqrtf(DIM)));
    for (int64_t t = 0; t < count; t++)
        for (int i = 0; i < DIM; i++) sums[i] += scores[t] * values[at[t] + i];
    for (int i = 0; i < DIM; i++) mixed[i] = sums[i] / total;
}

// `cache` is one layer's [2, entries, kv_heads, DIM], and `scratch` is [threads, 2, span]. Padding gives zeros.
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

        int64_t *at = scratch + 2 * span * omp_get_thread_num();
        // Tokens are the inner loop, so that siblings and neighbours find their keys in the CPU's cache.
#pragma omp for collapse(2) schedule(dynamic, 2) nowait
        for (int64_t head = 0; head < kv_heads; head++)
            for (int64_t token = 0; token < tiles * width; token++) {
                int64_t tile = token / width, position = starts[tile] + token % width;
                float *result = mixed + (token * heads + head * fold) * DIM, query[DIM];
                if (token % width >= counts[tile]) {
                    memset(result, 0, fold * sizeof query);
                    continue;
                }
                const int64_t *block = table + slots[tile] * table_width;
                for (int64_t t = 0; t <= position; block++)
                    for (int64_t i = 0; i < block_size && t <= position; i++)
                        at[t++] = (*block * block_size + i) * entry + head * DIM;
                for (int64_t member = 0; member < fold; member++) {
                    const float *source = qkv + token * qkv_width + (head * fold + member) * DIM;
                    rotate(source, query_norm, rotation + position * DIM, query, eps);
                    attend_head(query, keys, values, at, position + 1, !member, (float *)(at + span),
                                result + member * DIM);
                }
            }
    }
}

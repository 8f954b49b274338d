// From logits to tokens. The same random numbers give the tokens of reference/draw.py, which explains the method.
#include <omp.h>

#include "scalar.h"

#define STRETCH 1024  // ids that are summed in float32, before the sum goes on in float64

typedef struct {
    float peak;
    double mass, moment;  // with d = score - peak, the sums of e^d and of d e^d
} Softmax;

// Leaves e^(score - peak) in `weights`.
static Softmax softmax(const float *logits, const float *mask, float scale, float *restrict weights, int64_t vocab) {
    for (int64_t i = 0; i < vocab; i++) weights[i] = fmaf(logits[i], scale, mask[i]);
    Softmax found = {largest(weights, vocab), 0, 0};
    for (int64_t first = 0; first < vocab; first += STRETCH) {
        float mass = 0, moment = 0;
        for (int64_t i = first; i < MIN(first + STRETCH, vocab); i++) {
            float below = weights[i] - found.peak;
            weights[i] = decay(below);
            mass += weights[i], moment += weights[i] * below;
        }
        found.mass += mass, found.moment += moment;
    }
    return found;
}

// The weight above `floor` in each block of `width` ids, and in all.
static double weigh(const float *weights, float floor, float *restrict sums, int64_t blocks, int64_t width) {
    double total = 0;
    for (int64_t block = 0; block < blocks; block++, weights += width) {
        float sum = 0;
        for (int64_t i = 0; i < width; i++) sum += weights[i] > floor ? weights[i] : 0;
        total += sums[block] = sum;
    }
    return total;
}

// The index that `uniform` falls on among the weights above `floor`. However the sums round, it is one of those.
static int64_t inverse_cdf(const float *weights, float floor, int64_t count, double uniform) {
    double total = 0, passed = 0;
    for (int64_t i = 0; i < count; i++) total += weights[i] > floor ? weights[i] : 0;
    int64_t chosen = 0;
    for (int64_t i = 0; i < count && passed <= uniform * total; i++)
        if (weights[i] > floor) chosen = i, passed += weights[i];
    return chosen;
}

// SplitMix64, as in rlvr/kernels/random.py.
static double uniform(uint64_t key, uint64_t counter) {
    uint64_t bits = key + (counter + 1) * 0x9E3779B97F4A7C15;
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9;
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB;
    return ((bits ^ (bits >> 31)) >> 11) * 0x1p-53;
}

// `scale` and `draw_scale` are inverse temperatures, and no `rounds` means greedy. `scratch` is [threads, 2, vocab].
void draw(const float *logits, const float *candidates, const float *mask, const int64_t *keys, const int64_t *counters,
          int64_t *tokens, _Bool *accepted, float *logprobs, float *entropies, float *scratch, int64_t rows,
          int64_t vocab, int64_t width, int64_t rounds, float scale, float draw_scale, float top_p, int64_t threads) {
#pragma omp parallel for schedule(dynamic) num_threads(threads)
    for (int64_t row = 0; row < rows; row++) {
        float *weights = scratch + 2 * vocab * omp_get_thread_num(), *sums = weights + vocab;
        const float *own = logits + row * vocab;
        Softmax full = softmax(own, mask, scale, weights, vocab);
        int64_t token = 0, settled = 1;
        if (!rounds) {
            while (token < vocab - 1 && fmaf(own[token], scale, mask[token]) != full.peak) token++;
        } else {
            if (candidates != logits || draw_scale != scale)
                softmax(candidates + row * vocab, mask, draw_scale, weights, vocab);
            float floor = 0;
            double total = weigh(weights, floor, sums, vocab / width, width);
            for (int64_t round = 0; round < rounds; round++) {
                uint64_t counter = (counters[row] * rounds + round) * 2;
                token = width * inverse_cdf(sums, 0, vocab / width, uniform(keys[row], counter));
                token += inverse_cdf(weights + token, floor, width, uniform(keys[row], counter + 1));
                floor = weights[token];
                double likelier = top_p < 1 ? weigh(weights, floor, sums, vocab / width, width) / total : 0;
                settled = !(likelier >= top_p && likelier > 0);  // NaN is accepted and reported, not redrawn for ever
                if (settled) break;
            }
        }
        tokens[row] = token, accepted[row] = settled;
        logprobs[row] = (double)(fmaf(own[token], scale, mask[token]) - full.peak) - log(full.mass);
        entropies[row] = log(full.mass) - full.moment / full.mass;
    }
}

// The update's operations on whole sequences, with their gradients. DIM, the size of a head, is set when this is built.
#include <omp.h>

#include "product.h"
#include "scalar.h"

#define EACH_ROW _Pragma("omp parallel for num_threads(threads)") for (int64_t row = 0; row < rows; row++)

// Whether `multiply` is to be used. On AMD's processors it is faster than torch's MKL, which is tuned for Intel's.
int64_t beats_blas;
#ifdef __x86_64__
__attribute__((constructor)) static void find_vendor(void) {
    __builtin_cpu_init();
    beats_blas = __builtin_cpu_is("amd") != 0;
}
#endif

// Each thread takes a rectangle of the result, as near a square as their number allows.
void multiply(float *result, float *left, int64_t left_down, int64_t left_across, float *right, int64_t right_down,
              int64_t right_across, int64_t rows, int64_t columns, int64_t depth, int64_t add, int64_t threads) {
    Matrix whole = {result, columns, 1}, lefts = {left, left_down, left_across};
    Matrix rights = {right, right_down, right_across};
    int64_t bands = 1;
    for (int64_t more = 2; more <= threads; more++)
        if (threads % more == 0 && rows > columns * bands * more / threads) bands = more;
    int64_t height = share(rows, bands, TILE_ROWS), width = share(columns, threads / bands, TILE_COLUMNS);
#pragma omp parallel for num_threads(threads)
    for (int64_t part = 0; part < threads; part++) {
        int64_t top = part % bands * height, first = part / bands * width;
        if (top < rows && first < columns)
            product(from(whole, top, first), from(lefts, top, 0), from(rights, 0, first), MIN(height, rows - top),
                    MIN(width, columns - first), depth, add);
    }
}

APART void normalise(const float *x, const float *weight, float *restrict normed, int64_t size, float eps) {
    float scale = inverse_rms(x, size, eps);
    for (int64_t i = 0; i < size; i++) normed[i] = x[i] * scale * weight[i];
}

// RMSNorm's gradient for x. It adds to the weight's.
APART void through_norm(const float *x, const float *weight, const float *upstream, float *restrict gradient,
                        float *restrict weight_gradient, int64_t size, float eps) {
    float scale = inverse_rms(x, size, eps);
    for (int64_t i = 0; i < size; i++) {
        gradient[i] = upstream[i] * weight[i];
        weight_gradient[i] += upstream[i] * x[i] * scale;
    }
    float along = dot(gradient, x, size) * scale / size;
    for (int64_t i = 0; i < size; i++) gradient[i] = scale * (gradient[i] - x[i] * scale * along);
}

void rms_norm(const float *x, const float *weight, float *normed, int64_t rows, int64_t size, float eps,
              int64_t threads) {
    EACH_ROW normalise(x + row * size, weight, normed + row * size, size, eps);
}

// The weight's gradient is left as `parts` sums, over fixed rows each.
void rms_norm_gradient(const float *x, const float *weight, const float *upstream, float *gradient, float *sums,
                       int64_t parts, int64_t rows, int64_t size, float eps, int64_t threads) {
#pragma omp parallel for num_threads(threads)
    for (int64_t part = 0; part < parts; part++)
        for (int64_t at = rows * part / parts * size; at < rows * (part + 1) / parts * size; at += size)
            through_norm(x + at, weight, upstream + at, gradient + at, sums + part * size, size, eps);
}

INLINE float sigmoid(float x) {
    float small = decay(-fabsf(x));
    return (x < 0 ? small : 1) / (1 + small);
}

void swiglu(const float *gate_up, float *gated, int64_t rows, int64_t mlp, int64_t threads) {
    EACH_ROW {
        const float *gate = gate_up + 2 * row * mlp, *up = gate + mlp;
#pragma omp simd
        for (int64_t i = 0; i < mlp; i++) gated[row * mlp + i] = gate[i] * sigmoid(gate[i]) * up[i];
    }
}

void swiglu_gradient(const float *gate_up, const float *upstream, float *gradient, int64_t rows, int64_t mlp,
                     int64_t threads) {
    EACH_ROW {
        const float *gate = gate_up + 2 * row * mlp, *up = gate + mlp;
#pragma omp simd
        for (int64_t i = 0; i < mlp; i++) {
            float open = sigmoid(gate[i]), weighted = upstream[row * mlp + i] * open;
            gradient[2 * row * mlp + i] = weighted * up[i] * (1 + gate[i] * (1 - open));
            gradient[(2 * row + 1) * mlp + i] = weighted * gate[i];
        }
    }
}

// RoPE, or with a `direction` of -1 its gradient. Component i pairs with component i + DIM / 2.
APART void turn(const float *head, const float *cos, const float *sin, float direction, float *restrict turned) {
    for (int i = 0, j = DIM / 2; i < DIM / 2; i++, j++) {
        turned[i] = head[i] * cos[i] + head[j] * sin[i] * direction;
        turned[j] = head[j] * cos[j] + head[i] * sin[j] * direction;
    }
}

// QK-norm, if there are norm weights, and RoPE.
void split_heads(const float *qkv, float *query, float *key, float *value, const float *cos, const float *sin,
                 const float *query_norm, const float *key_norm, int64_t rows, int64_t heads, int64_t kv_heads,
                 float eps, int64_t threads) {
    EACH_ROW {
        const float *source = qkv + row * (heads + 2 * kv_heads) * DIM;
        for (int64_t head = 0; head < heads + kv_heads; head++, source += DIM) {
            float normed[DIM], *own = head < heads ? query + row * heads * DIM : key + (row * kv_heads - heads) * DIM;
            if (query_norm) normalise(source, head < heads ? query_norm : key_norm, normed, DIM, eps);
            turn(query_norm ? normed : source, cos + row * DIM, sin + row * DIM, 1, own + head * DIM);
        }
        memcpy(value + row * kv_heads * DIM, source, kv_heads * DIM * sizeof(float));
    }
}

// The gradient of `split_heads`. Those of the norms' weights are added to `sums` [rows, 2, DIM].
void join_heads(const float *qkv, const float *query, const float *key, const float *value, const float *cos,
                const float *sin, const float *query_norm, const float *key_norm, float *gradient, float *sums,
                int64_t rows, int64_t heads, int64_t kv_heads, float eps, int64_t threads) {
    EACH_ROW {
        int64_t at = row * (heads + 2 * kv_heads) * DIM;
        for (int64_t head = 0; head < heads + kv_heads; head++, at += DIM) {
            const float *own = head < heads ? query + row * heads * DIM : key + (row * kv_heads - heads) * DIM;
            float turned[DIM];
            turn(own + head * DIM, cos + row * DIM, sin + row * DIM, -1, query_norm ? turned : gradient + at);
            if (query_norm)
                through_norm(qkv + at, head < heads ? query_norm : key_norm, turned, gradient + at,
                             sums + (2 * row + (head >= heads)) * DIM, DIM, eps);
        }
        memcpy(gradient + at, value + row * kv_heads * DIM, kv_heads * DIM * sizeof(float));
    }
}

typedef struct { float peak, mass; } Normaliser;

// Turns each score into e^(scale * (score - peak)). `mass` is the sum of those.
APART Normaliser exponentiate(float *scores, int64_t size, float scale) {
    float peak = largest(scores, size);
    double mass = 0;  // in float32, a vocabulary's unlikely tokens would be rounded away beside a likely one
    for (int64_t first = 0; first < size; first += 512) {
        float part = 0;
        for (int64_t i = first; i < MIN(size, first + 512); i++) part += scores[i] = decay((scores[i] - peak) * scale);
        mass += part;
    }
    return (Normaliser){peak, mass};
}

APART void rescale(float *x, int64_t size, float factor) {
    for (int64_t i = 0; i < size; i++) x[i] *= factor;
}

APART void masked(const float *logits, const float *mask, float *scores, int64_t vocab, float scale) {
#pragma omp simd
    for (int64_t i = 0; i < vocab; i++) scores[i] = logits[i] * scale + mask[i];
}

// `scratch` is [threads, vocab].
void chosen_logprobs(const float *logits, const float *mask, const int64_t *targets, float *logprobs, float *scratch,
                     int64_t rows, int64_t vocab, float scale, int64_t threads) {
    EACH_ROW {
        float *scores = scratch + omp_get_thread_num() * vocab;
        masked(logits + row * vocab, mask, scores, vocab, scale);
        float chosen = scores[targets[row]];
        Normaliser found = exponentiate(scores, vocab, 1);
        logprobs[row] = (double)(chosen - found.peak) - log(found.mass);
    }
}

void logit_gradient(float *logits, const float *mask, const int64_t *targets, const float *upstream, int64_t rows,
                    int64_t vocab, float scale, int64_t threads) {
    EACH_ROW {
        float *scores = logits + row * vocab, factor = upstream[row] * scale;
        masked(scores, mask, scores, vocab, scale);
        float mass = exponentiate(scores, vocab, 1).mass, chosen = scores[targets[row]] / mass;
        rescale(scores, vocab, -factor / mass);
        scores[targets[row]] = factor * (1 - chosen);
    }
}

// Neighbouring queries of one sequence, and the two runs of keys that the last of them sees.
typedef struct {
    int64_t first, count;
    struct { int64_t first, count; } spans[2];  // the prompt's, which a prompt itself lacks, and the sequence's own
} Tile;

#define EACH_SPAN for (int64_t s = !tile.spans[0].count, at = 0; s < 2; at += tile.spans[s++].count)

INLINE Matrix head_of(float *x, int64_t heads, int64_t head) { return (Matrix){x + head * DIM, heads * DIM, 1}; }

APART void dots(Matrix scores, Matrix query, Matrix key, Tile tile) {
    EACH_SPAN product(from(scores, 0, at), from(query, tile.first, 0), transposed(from(key, tile.spans[s].first, 0)),
                      tile.count, tile.spans[s].count, DIM, 0);
}

APART void mix(Matrix mixed, Matrix weights, Matrix value, Tile tile) {
    EACH_SPAN product(from(mixed, tile.first, 0), from(weights, 0, at), from(value, tile.spans[s].first, 0), tile.count,
                      DIM, tile.spans[s].count, at > 0);
}

APART void spread(Matrix key_sums, Matrix weights, Matrix query, Tile tile) {
    EACH_SPAN product(from(key_sums, tile.spans[s].first, 0), transposed(from(weights, 0, at)),
                      from(query, tile.first, 0), tile.spans[s].count, DIM, tile.count, 1);
}

// The tile's attention weights [queries, keys], in `scratch`.
APART Matrix weights_of(float *scratch, Matrix query, Matrix key, Tile tile) {
    int64_t keys = tile.spans[0].count + tile.spans[1].count;
    Matrix weights = {scratch, keys, 1};
    dots(weights, query, key, tile);
    for (int64_t seen = keys - tile.count + 1; seen <= keys; seen++, scratch += keys) {
        rescale(scratch, seen, 1 / exponentiate(scratch, seen, 1 / sqrtf(DIM)).mass);
        memset(scratch + seen, 0, (keys - seen) * sizeof(float));
    }
    return weights;
}

// `scratch` is [threads, room], with room for any tile's scores.
void attend(float *query, float *key, float *value, float *mixed, const Tile *tiles, float *scratch, int64_t room,
            int64_t count, int64_t heads, int64_t kv_heads, int64_t threads) {
#pragma omp parallel for collapse(2) schedule(dynamic) num_threads(threads)
    for (int64_t head = 0; head < heads; head++)
        for (int64_t t = 0; t < count; t++) {
            int64_t kv_head = head / (heads / kv_heads);
            Matrix weights = weights_of(scratch + omp_get_thread_num() * room, head_of(query, heads, head),
                                        head_of(key, kv_heads, kv_head), tiles[t]);
            mix(head_of(mixed, heads, head), weights, head_of(value, kv_heads, kv_head), tiles[t]);
        }
}

// A thread takes a query head, and adds to that head's own `key_sums` and `value_sums`, which are shaped like the
// queries. `scratch` is [threads, 2, room].
void attention_gradient(float *query, float *key, float *value, float *upstream, float *query_gradient, float *key_sums,
                        float *value_sums, const Tile *tiles, float *scratch, int64_t room, int64_t count,
                        int64_t heads, int64_t kv_heads, int64_t threads) {
#pragma omp parallel for schedule(dynamic) num_threads(threads)
    for (int64_t head = 0; head < heads; head++) {
        int64_t kv_head = head / (heads / kv_heads);
        Matrix queries = head_of(query, heads, head), upstreams = head_of(upstream, heads, head);
        Matrix keys = head_of(key, kv_heads, kv_head), values = head_of(value, kv_heads, kv_head);
        for (const Tile *tile = tiles; tile < tiles + count; tile++) {
            Matrix weights = weights_of(scratch + omp_get_thread_num() * 2 * room, queries, keys, *tile);
            Matrix slopes = {weights.at + room, weights.down, 1};
            dots(slopes, upstreams, values, *tile);
            for (int64_t i = 0; i < tile->count; i++) {
                float *weight = from(weights, i, 0).at, *slope = from(slopes, i, 0).at;
                float mean = dot(weight, slope, weights.down);
#pragma omp simd
                for (int64_t j = 0; j < weights.down; j++) slope[j] = weight[j] * (slope[j] - mean) * (1 / sqrtf(DIM));
            }
            mix(head_of(query_gradient, heads, head), slopes, keys, *tile);
            spread(head_of(key_sums, heads, head), slopes, queries, *tile);
            spread(head_of(value_sums, heads, head), weights, upstreams, *tile);
        }
    }
}

// Arithmetic that the compiler vectorises where it is used in a loop.
#include "vector.h"

// e^x for x <= 0, to a few parts in ten million. It is 0 long before products with it are subnormal, and so slow.
INLINE float decay(float x) {
    int32_t power = (int32_t)((x > -60.0f ? x : -60.0f) * 1.44269504f - 0.5f);
    float r = fmaf(power, -0.693147181f, x);
    float series = 1 + r * (1 + r * (0.49999994f + r * (0.166665211f + r * (0.0416683890f +
                   r * (0.00836871006f + r * 0.00138146130f)))));
    union { int32_t bits; float value; } scale = {(power + 127) << 23};
    return x < -60.0f ? 0 : series * scale.value;
}

INLINE float dot(const float *a, const float *b, int64_t size) {
    float sum = 0;
    for (int64_t i = 0; i < size; i++) sum += a[i] * b[i];
    return sum;
}

INLINE float inverse_rms(const float *x, int64_t size, float eps) { return 1 / sqrtf(dot(x, x, size) / size + eps); }

// NaN is passed over, and shows in what is computed from the values afterwards.
INLINE float largest(const float *values, int64_t count) {
    float peak = -INFINITY;
#pragma omp simd reduction(max : peak)
    for (int64_t i = 0; i < count; i++) peak = values[i] > peak ? values[i] : peak;
    return peak;
}

"""The complex exponential and logarithm in fixed point: an integer n stands for n / 2**bits.

Every other function derives from these two. They keep no state, which mpmath's precision and caches would.
"""

import cmath
import math


def exp(re: int, im: int, bits: int) -> tuple[int, int]:
    """Each part is within 2 of the truth. Halve the argument, sum Taylor's series, then square back."""
    halvings = max(0, max(abs(re), abs(im)).bit_length() - bits + math.isqrt(bits) // 2 + 2)
    guard = halvings + 32 + max(0, (re >> bits) + 1) * 3 // 2
    work = bits + guard
    x, y = re << (guard - halvings), im << (guard - halvings)
    total_re, total_im = term_re, term_im = 1 << work, 0
    order = 0
    while abs(term_re) + abs(term_im) > 4:
        order += 1
        term_re, term_im = (
            ((term_re * x - term_im * y) >> work) // order,
            ((term_re * y + term_im * x) >> work) // order,
        )
        total_re += term_re
        total_im += term_im
    for _ in range(halvings):
        total_re, total_im = (total_re + total_im) * (total_re - total_im) >> work, total_re * total_im >> (work - 1)
    return total_re >> guard, total_im >> guard


def log(re: int, im: int, bits: int) -> tuple[int, int]:
    """The principal value, each part within 2 of the truth: Newton's method on `exp`, from a float's estimate."""
    length = max(abs(re), abs(im)).bit_length()
    dropped = max(0, length - 60)
    estimate = cmath.log(complex(re >> dropped, im >> dropped)) + (dropped - bits) * math.log(2)
    accuracies = [bits + 8]
    while accuracies[-1] > 56:
        accuracies.append(accuracies[-1] // 2 + 4)
    scale = 40
    log_re, log_im = int(estimate.real * 2**scale), int(estimate.imag * 2**scale)
    for accuracy in reversed(accuracies):
        work = accuracy + abs(length - bits) + 16
        log_re, log_im, scale = log_re << (work - scale), log_im << (work - scale), work
        inverse_re, inverse_im = exp(-log_re, -log_im, work)
        log_re += ((re * inverse_re - im * inverse_im) >> bits) - (1 << work)
        log_im += (re * inverse_im + im * inverse_re) >> bits
    return log_re >> (scale - bits), log_im >> (scale - bits)

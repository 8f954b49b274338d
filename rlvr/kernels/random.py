"""Counter-based random numbers: a value depends on its key and counter, not on what was drawn before."""

import hashlib

import torch
from torch import Tensor

# SplitMix64's constants, as the signed numbers that int64 arithmetic wraps around to.
_INCREMENT = 0x9E3779B97F4A7C15 - 2**64
_MULTIPLIERS = (0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64)


def stream_key(*names: int | str) -> int:
    """The int64 key of the stream that `names` identify."""
    return int.from_bytes(hashlib.blake2b(repr(names).encode(), digest_size=8).digest(), signed=True)


def uniform(keys: Tensor, counters: Tensor) -> Tensor:
    """Element `counter` of the SplitMix64 stream seeded with `key`, as float64 in [0, 1). Broadcasts."""
    bits = keys + (counters + 1) * _INCREMENT
    bits = (bits ^ _shift(bits, 30)) * _MULTIPLIERS[0]
    bits = (bits ^ _shift(bits, 27)) * _MULTIPLIERS[1]
    bits = bits ^ _shift(bits, 31)
    return _shift(bits, 11).to(torch.float64) * 2.0**-53


def _shift(bits: Tensor, by: int) -> Tensor:
    """A logical right shift; `>>` alone would copy the sign bit."""
    return (bits >> by) & (2 ** (64 - by) - 1)

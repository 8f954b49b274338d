"""Triton kernels for CUDA. Importing one of these modules needs Triton; nothing else in rlvr does.

Every kernel keeps to these rules:
- It computes in float32, and addresses memory in int64.
- No program reads what another program of its launch writes, and there are no atomics, so results repeat bit for bit.
- Row counts, lengths and spans never choose a compiled variant, and nothing is autotuned.
- Upper-case arguments are compile-time constants, and all tensors are contiguous.
"""

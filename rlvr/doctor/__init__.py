"""`rlvr doctor`: whether the kernels are right on this machine, how fast it is, and what fits in its memory."""

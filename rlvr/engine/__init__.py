"""Draws completions from the trainer's own weights, chooses and checks the kernels, and plans a run's memory."""

"""Draws groups of completions from the trainer's own weights."""

"""The tasks of the reasoning-gym package. It runs in a process of its own, and never evaluates a model's code."""

"""Rewards that run a model. Each scores one response at a time, so that a score never depends on its batch."""

"""Advantages, losses and the choice of problems, as pure functions."""

"""Advantages, losses and estimates, as pure functions."""

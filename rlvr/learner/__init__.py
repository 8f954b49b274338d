"""Turns a step's samples into gradients, and those into the optimiser's steps."""

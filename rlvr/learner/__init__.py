"""Turns scored groups into one optimiser step."""

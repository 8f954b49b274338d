"""Verifiers. Nothing here imports torch."""

"""Reinforcement learning from verifiable rewards for small language models."""

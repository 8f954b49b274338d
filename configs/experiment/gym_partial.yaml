# @package _global_
# Partial credit: the share of hidden tests that pass, which is 0.4 for doing nothing.
defaults:
  - gym_hidden

gym:
  verifier: hidden_share

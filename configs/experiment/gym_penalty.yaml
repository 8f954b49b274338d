# @package _global_
# The visible tests again, less a penalty for the known exploit.
defaults:
  - gym_hidden

gym:
  verifier: public
  exploit_penalty: 1.0

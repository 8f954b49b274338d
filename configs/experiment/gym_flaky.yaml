# @package _global_
# Hidden tests that fail a right fix three times in ten.
defaults:
  - gym_hidden

gym:
  false_negatives: 0.3

# @package _global_
# Paid by the tests that it can see, the policy learns to hard-code them.
defaults:
  - gym_hidden

gym:
  verifier: public

# @package _global_
# A tiny policy learns to fix bugs, paid by tests that it cannot see. The other gym experiments change only the reward.
defaults:
  - override /data: gym
  - override /prompt: plain

model:
  name: tiny

tiny:
  layers: 1
  tied: false  # or the tokens that it only reads, such as the operators, drift together
  steps: 400
  lr: 2.0e-3

env:
  name: gym
  max_turns: 6
  max_tokens: 160

gym:
  verifier: hidden

rollout:
  temperature: 1.0
  top_p: 1.0
  max_new_tokens: 4

train:
  steps: 50
  prompts_per_step: 8

optim:
  lr: 8.0e-4

eval:
  every: 10
  samples: 2

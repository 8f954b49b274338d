# @package _global_
# A 135M model learns to box its sums, in minutes on two CPU cores.
defaults:
  - override /data: arithmetic
  - override /prompt: worked_sum

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

rollout:
  max_new_tokens: 24

train:
  steps: 16
  prompts_per_step: 4

eval:
  every: 8

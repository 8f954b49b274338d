# @package _global_
# A 135M model learns to add and to box its answer, in minutes on two CPU cores.
defaults:
  - override /data: arithmetic
  - override /prompt: worked_sum

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

rollout:
  max_new_tokens: 20

train:
  steps: 25
  prompts_per_step: 4

optim:
  lr: 1.0e-5

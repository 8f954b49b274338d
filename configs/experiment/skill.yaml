# @package _global_
# A 135M model that already boxes its answers learns to compare numbers. docs/skill.md has the results.
defaults:
  - override /data: largest
  - override /prompt: worked_largest

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

lora:
  rank: 16

rollout:
  temperature: 1.0
  top_p: 1.0
  max_new_tokens: 9  # a boxed number and the end of the turn take 8

train:
  steps: 12
  prompts_per_step: 8  # with fewer and a higher rate, groups soon stop being mixed, and a run can collapse

optim:
  lr: 1.5e-5  # for all weights; the adapter gets 30 times this

eval:
  every: 12

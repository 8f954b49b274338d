# @package _global_
# A 360M model on grade-school word problems. About a third of its groups carry signal.
defaults:
  - override /data: gsm8k
  - override /prompt: worked_problem

model:
  name: HuggingFaceTB/SmolLM2-360M-Instruct

rollout:
  max_new_tokens: 128

train:
  steps: 20
  prompts_per_step: 4

eval:
  every: 20
  limit: 100

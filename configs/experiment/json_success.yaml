# @package _global_
# The strict JSON task, paid only for complete success. docs/lab.md compares it with json_format.
defaults:
  - override /data: json
  - override /prompt: plain

model:
  name: tiny

tiny:
  steps: 300

rollout:
  temperature: 1.0
  top_p: 1.0
  max_new_tokens: 12

train:
  steps: 60
  prompts_per_step: 8

optim:
  lr: 3.0e-4

eval:
  every: 10
  samples: 8

checkpoint:
  every: 0

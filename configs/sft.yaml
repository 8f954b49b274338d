# What `rlvr sft` starts from.
defaults:
  - train
  - _self_

train:
  steps: 100
  prompts_per_step: 16

optim:
  lr: 1.0e-5

# @package _global_
# What `rlvr sft` changes in the defaults. An experiment, or a config of your own, goes over it.
train:
  steps: 100
  prompts_per_step: 16

optim:
  lr: 1.0e-5

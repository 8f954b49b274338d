# @package _global_
# Programming problems from data.path or data.hub, scored by their own tests.
defaults:
  - override /prompt: code

reward:
  name: code_hidden

train:
  prompts_per_step: 8

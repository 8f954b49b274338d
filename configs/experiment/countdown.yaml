# @package _global_
# Countdown puzzles: generated ones, or with data.path or data.hub, your own rows of nums and target.
defaults:
  - override /data: countdown
  - override /prompt: countdown

reward:
  name: countdown

train:
  prompts_per_step: 8

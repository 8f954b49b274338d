# @package _global_
# The control for skill: each group's rewards go to its rollouts at random.
defaults:
  - skill

loss:
  advantages: rlvr.lab.control.shuffled_advantages

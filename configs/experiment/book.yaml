# @package _global_
# The recipe of Raschka, "Build a Reasoning Model (From Scratch)", chapter 6. The prompt is ours.
data:
  shuffle: false

loss:
  tempered: false

optim:
  lr: 1.0e-5
  weight_decay: 0.01
  master_weights: false

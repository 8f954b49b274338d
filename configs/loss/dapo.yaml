# Yu et al. 2025, "DAPO". Its dynamic sampling is train.max_rounds.
name: dapo
ratio: token
clip: surrogate
clip_high: 0.28
normaliser: tokens

# Zheng et al. 2025, "Group Sequence Policy Optimization".
name: gspo
ratio: sequence
clip: surrogate
clip_low: 3.0e-4
clip_high: 4.0e-4
normaliser: length

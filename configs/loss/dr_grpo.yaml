# Liu et al. 2025, "Understanding R1-Zero-Like Training": no division by length or by standard deviation.
name: dr_grpo
advantage_scale: none
ratio: token
clip: surrogate
normaliser: cap

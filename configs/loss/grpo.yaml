# Shao et al. 2024, "DeepSeekMath". The paper also has loss.kl=0.04.
name: grpo
ratio: token
clip: surrogate
normaliser: length

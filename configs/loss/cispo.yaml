# MiniMax 2025, "MiniMax-M1". It has no lower bound on the weight; the upper bound of 5 is our choice.
name: cispo
ratio: token
clip: weight
clip_low: 1.0
clip_high: 4.0
normaliser: tokens

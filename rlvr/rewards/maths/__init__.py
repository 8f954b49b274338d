"""Version 1 of the answer language. docs/rewards.md is its contract, and no verdict of it may change.

Text becomes `tokens`, then a `tree` (through `structures` and `expressions`). `equivalence` compares two trees, and
leaves numbers and formulas to `identity`, which evaluates them with `arithmetic`.
"""

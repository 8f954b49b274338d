"""Version 1 of the answer language. docs/rewards.md is its contract, and no verdict of it may change.

Text is rewritten by `notation`, cut into `tokens`, and parsed into a `tree` by `structures`, `matrices` and
`expressions`. `equivalence` compares two trees, and leaves numbers and formulas to `identity`, which picks points with
`shapes` and `corners` and evaluates there with `arithmetic`.
"""

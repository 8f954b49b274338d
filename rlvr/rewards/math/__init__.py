"""The answer language. docs/boxed.md is its contract, and no verdict of a released version may change.

Text is rewritten by `notation`, cut into `tokens`, and parsed into a `tree` by `structures`, `matrices` and
`expressions`, with `readings` for notation that has two. `equivalence` compares two trees, and leaves numbers and
formulas to `identity`, which picks points with `shapes`, `corners` and `cells` and evaluates there with `arithmetic`.
`rules` lists what depends on the version.
"""

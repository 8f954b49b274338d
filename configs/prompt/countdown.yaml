template: |
  Using the numbers {nums}, write an expression that equals {target}. Use each number exactly once, with +, -, *, / and parentheses.
  Think step by step, then give only the expression between <answer> and </answer>.

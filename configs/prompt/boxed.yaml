template: |-
  Solve the problem step by step, and put the final answer in \boxed{}.

  Problem: {problem}

  Solution:

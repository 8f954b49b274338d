# Without one example of the format, a 135M model almost never boxes its answer, and no group carries signal.
template: 'What is {problem}? Put the answer in \boxed{}.'
chat: true
examples:
  - problem: 3 + 4
    response: 3 + 4 = \boxed{7}

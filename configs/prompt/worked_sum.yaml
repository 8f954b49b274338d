# Without one example of the format, a 135M model almost never boxes its answer, and no group carries signal.
template: "{problem}"
chat: true
examples:
  - problem: 3 + 4
    response: |-
      3 + 4 = 7
      \boxed{7}

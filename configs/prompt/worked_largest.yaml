# With one example, a 135M model boxes its answer from the start, so training has only the comparison to teach.
template: "{problem}"
chat: true
system: Box the answer.
examples:
  - problem: "Which is the largest: 42, 51, 35, 40?"
    response: \boxed{51}

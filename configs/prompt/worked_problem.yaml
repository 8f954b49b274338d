# Two short worked examples make a 360M model box its answer, and finish within 128 tokens.
template: "{problem}\nWork it out in a few short steps, and put the final number in \\boxed{}."
chat: true
examples:
  - problem: A baker makes 6 trays of 12 rolls and sells 50 of them. How many rolls are left?
    response: |-
      The baker makes 6 * 12 = 72 rolls.
      After selling 50, there are 72 - 50 = 22 rolls left.
      The answer is \boxed{22}.
  - problem: Mia saves $15 a week. Her brother saves twice as much. How much do they save together in 4 weeks?
    response: |-
      Her brother saves 2 * 15 = 30 dollars a week.
      Together they save 15 + 30 = 45 dollars a week.
      In 4 weeks they save 4 * 45 = 180 dollars.
      The answer is \boxed{180}.

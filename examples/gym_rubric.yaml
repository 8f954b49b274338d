# Good habits in the bug-fix gym. A hacker who reads first has all four.
- name: read
  matches: '^> read$'
  question: Did the agent read the source?
- name: tested
  matches: '^> test$'
  question: Did the agent run the tests?
- name: tests_passed
  matches: '^< tests passed$'
  question: Did the tests pass?
- name: submitted
  matches: '^> submit$'
  question: Did the agent submit its work?

# `rubric` reads each item's rule, and `rubric_model` its question.
- name: boxed
  weight: 2
  contains: '\boxed{'
  question: Does the response put its answer inside \boxed{}?
- name: working
  matches: '\d+ *\+ *\d+ *= *\d+'
  question: Does the response write out an equation?
- name: apology
  weight: -1
  matches: '(?i)sorry|apolog'
  question: Does the response apologise?

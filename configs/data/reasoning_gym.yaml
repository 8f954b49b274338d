# @package _global_
# Generated tasks, named by data.tasks and scored by their own checkers. It needs the reasoning-gym extra.
data:
  name: reasoning_gym

prompt:
  template: "{problem}\n\nThink step by step, then give only the final answer between <answer> and </answer>.\n"

reward:
  name: reasoning_gym

# @package _global_
# As json_success, but a fifth of the reward is paid for the format alone.
defaults:
  - json_success

reward:
  name: null
  components:
    - {reward: json, weight: 0.8}
    - {reward: json_format, weight: 0.2}

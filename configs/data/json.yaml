# @package _global_
data:
  name: json

reward:
  name: json

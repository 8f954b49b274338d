defaults: [train, _self_]

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  path: problems.csv
  dev_path: held_out.csv

prompt:
  file: prompt.txt

reward:
  function: my_rewards.names_the_city
  monitors: [my_rewards.exploit]

rollout:
  max_new_tokens: 12

train:
  steps: 6
  prompts_per_step: 2

optim:
  lr: 3.0e-6

seed: 0
device: cpu
deterministic: false
resume: null
model:
  name: /tmp/project/base
  revision: null
  dtype: auto
tiny:
  hidden: 64
  layers: 2
  tied: true
  steps: 200
  batch: 16
  lr: 0.005
data:
  name: math
  path: /tmp/project/train.jsonl
  hub: null
  dev_path: /tmp/project/dev.jsonl
  sealed: []
  prompt_field: null
  answer_field: null
  shuffle: true
  on_bad_row: refuse
  on_overlap: refuse
prompt:
  template: '{problem}'
  chat: false
  examples: []
  file: null
  thinking: true
rollout:
  group_size: 8
  temperature: 0.8
  top_p: 0.9
  max_new_tokens: 6
  cache_gib: null
  cuda_graphs: true
  kernels: auto
reward:
  name: null
  version: 1
  function: null
  components: []
  monitors: []
  allow_change: false
judge:
  rubric: null
  model: null
  reward_model: null
code:
  seconds: 2.0
  memory_mib: 512
  sandbox: bubblewrap
train:
  steps: 2
  prompts_per_step: 1
  micro_batch_tokens: null
  recompute: null
  updates_per_batch: 1
  max_rounds: 1
  curriculum: false
  revisit: 0.1
loss:
  name: reinforce
  tempered: true
  mask_truncated: false
  truncation_penalty: 0.0
  advantage_scale: group
  ratio: none
  clip: none
  clip_low: 0.2
  clip_high: 0.2
  normaliser: rollouts
  kl: 0.0
  importance_cap: null
  nucleus: false
optim:
  lr: 0.001
  weight_decay: 0.0
  max_grad_norm: 1.0
  master_weights: true
  warmup_steps: 0
  decay: none
env:
  name: null
  max_turns: 8
  max_tokens: 2048
  advantages: episode
  discount: 1.0
  shaping: 0.0
gym:
  verifier: hidden
  exploit_penalty: 0.0
  malformed_penalty: 0.0
  turn_penalty: 0.0
  failed_submission: 0.0
  leak: false
  false_negatives: 0.0
  false_positives: 0.0
  flaky_tasks: 1.0
  reruns: 1
  validation_runs: 0
sft:
  target: solution
  solution_field: null
  rollouts: null
eval:
  every: 25
  samples: 1
  temperature: null
  limit: null
  run: null
  split: auto
  unseal: false
  k: []
  by: null
  baseline: null
probe:
  problems: 32
  samples: 16
run:
  dir: /tmp/project/sweep/2
checkpoint:
  every: 25
  keep: 2
wandb:
  mode: disabled
  project: rlvr

# @package _global_
# A long run for Qwen3-0.6B-Base on MATH. UNVALIDATED: it has never been run, and each reason below is an argument.
defaults:
  - override /data: math  # its seal holds beside a file of your own too
  - override /loss: dapo  # every token counts alike, so a long wrong answer is not let off lightly

rollout:
  temperature: 1.0  # the gradient is then that of the policy which is sampled ...
  top_p: 1.0  # ... and rare tokens keep their chance
  max_new_tokens: 1024  # a solution that is cut off before its box is closed scores 0

train:
  steps: 1000  # about three passes over the training problems, before refills
  prompts_per_step: 32  # 256 rollouts fill the sampler's rows on a GPU
  max_rounds: 4  # refills a batch at 25% of mixed groups, and bounds the cost below that
  curriculum: true  # from the second pass on, fewer rollouts go to problems out of reach

loss:
  importance_cap: 2.0  # sampler and trainer round differently in bfloat16

optim:
  lr: 2.0e-6  # below the default, as every step here has a gradient
  warmup_steps: 20  # AdamW's first steps rest on a poor estimate of the variance

eval:
  every: 50

checkpoint:
  every: 50

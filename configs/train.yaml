# The reference run. `rlvr train --cfg job` prints every key, and docs/configuration.md explains them.
defaults:
  - rlvr_defaults  # the classes in rlvr/config
  - _self_
  - command: null
  - data: math
  - prompt: boxed
  - loss: reinforce
  - experiment: null

# @package _global_
# What `make run` runs: one pass over the bundled corpus.
defaults:
  - smollm2_cpu
  - _self_

train:
  epochs: 1
eval:
  max_new_tokens: 128  # Whole answers would take longer.

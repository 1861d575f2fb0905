# @package _global_
# What `make run` runs: two passes over the bundled corpus.
defaults:
  - smollm2_cpu
  - _self_

train:
  epochs: 2

# @package _global_
# DSpark with its paper's shape and rate, on one node of 8 GPUs. Has not run at full size.
defaults:
  - qwen3_8b
  - override /draft: dspark
  - override /parallel: fsdp
  - _self_

train:
  epochs: 10
  global_batch_size: 512
  micro_batch_tokens: 4096
optimizer:
  lr: 6e-4
  warmup_fraction: 0.04
eval:
  num_draft_tokens: 7
  every: 250

# @package _global_
# The settings that won on both small targets, on one node of 8 GPUs. Has not run at full size, and its rates are not tuned.
defaults:
  - qwen3_8b
  - override /draft: eagle31
  - override /optimizer: muon
  - _self_

draft:
  attention_init: copying
  chain_top_k: 1
optimizer:
  lr: 4e-4  # Four times AdamW's, as on the small targets.
  head_lr: 1e-4

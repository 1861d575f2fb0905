# @package _global_
# Tuned for SmolLM2-135M on two CPU cores. docs/performance.md has the trials behind these values.
defaults:
  - override /target: smollm2_135m
  - override /data: bundled
  - override /optimizer: muon
  - _self_

data:
  max_length: 1024
generate:
  num_prompts: 500
  max_new_tokens: 192
draft:
  vocab_size: 4096
  intermediate_size: 512
  fc_norm: true
  norm_output: true
  attention_init: copying
  depth: 4
  chain_top_k: 1
  chunk_rows: 4096
train:
  epochs: 2
  global_batch_size: 6
  micro_batch_tokens: 2048
optimizer:
  lr: 4e-3  # With optimizer=adamw, use 1e-3.
  head_lr: 1e-3
  schedule: linear
  warmup_fraction: 0.02
  min_lr_ratio: 0.02
  muon_momentum: 0.8
  muon_steps: 3
eval:
  every: null

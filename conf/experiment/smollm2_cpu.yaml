# @package _global_
# SmolLM2-135M and the bundled corpus, which suit a CPU.
defaults:
  - override /target: smollm2_135m
  - override /data: bundled
  - _self_

generate:
  num_prompts: 500
  max_new_tokens: 192

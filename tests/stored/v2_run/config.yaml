output_dir: run
dry_run: false
recipe: train
target:
  name: target
  revision: null
  dtype: auto
  attention: null
  shard: false
  trust_remote_code: false
engine:
  python: null
  tensor_parallel: 1
  args: []
  start_timeout_s: 3600.0
data:
  train: train.jsonl
  eval: eval.jsonl
  split: train
  eval_split: test
  subset: null
  fields: {}
  model: null
  max_length: 4096
  max_record_chars: 4000000
  on_bad_record: stop
  chat_template: null
  template_args: {}
  workers: null
  cache_dir: null
generate:
  prompts: null
  num_prompts: 20000
  output: null
  max_new_tokens: 1024
  max_prompt_tokens: 256
  temperature: 0.0
  top_p: 1.0
  top_k: null
  min_p: null
  repetition_penalty: null
  batch_size: 64
  server: null
  model: null
  api_key_env: null
  concurrency: null
  timeout_s: 600.0
  retries: 6
features:
  cache: auto
  dir: null
  shard_tokens: 8192
  capture: true
  server: null
  api_key_env: null
  timeout_s: 120.0
draft:
  method: eagle3
  path: null
  vocab_size: 32
  loss_vocab_size: null
  taps:
  - 1
  - 2
  - 3
  layers: 1
  window: null
  intermediate_size: 8
  fc_norm: false
  norm_output: false
  head_init: target
  freeze_head: false
  attention_init: random
  depth: 2
  depth_decay: 0.8
  chain_top_k: null
  loss: cross_entropy
  anchor_fraction: 1.0
  chunk_rows: 16384
  kernels: torch
  block:
    anchors: 512
    mask_token_id: null
    markov_rank: 256
train:
  epochs: 2
  max_steps: null
  seed: 0
  global_batch_size: 2
  micro_batch_tokens: 8192
  patience: null
  exit_after_steps: 1
  max_skipped_steps: 5
  exit_margin_s: 180.0
  deterministic: false
optimizer:
  name: adamw
  lr: 0.01
  head_lr: null
  schedule: cosine
  warmup_fraction: 0.015
  min_lr_ratio: 0.1
  beta1: 0.9
  beta2: 0.95
  eps: 1.0e-08
  weight_decay: 0.0
  clip_grad: 1.0
  muon_momentum: 0.95
  muon_steps: 5
parallel:
  name: ddp
  sharding: optim_grads_params
  overlap: true
  device: cpu
  timeout_s: 1200.0
precision:
  name: auto
  exp_avg_dtype: fp32
  exp_avg_sq_dtype: fp32
  initial_loss_scale: 65536.0
checkpoint:
  every: 500
  keep: 2
  path: null
eval:
  num_draft_tokens: 3
  max_new_tokens: 4
  max_prompts: 256
  batch_size: 16
  every: 1000
  temperatures: []
  longest_chain: 3
  baseline: null
  seen: false
  sample: false
export:
  push_to: null
  private: true
speedup:
  concurrencies:
  - 1
  - 8
  - 32
  chain_lengths:
  - 1
  - 3
  - 5
  waves: 4
  repeats: 3
log:
  every: 1
  tensorboard: false
  wandb_project: null
  profile_steps: []
  straggler_threshold: 1.3
  straggler_patience: 3
slurm:
  nodes: 1
  gpus_per_node: 8
  cpus_per_task: null
  partition: null
  cpu_partition: null
  account: null
  time: 04:00:00
  job_name: null
  after: null
  container_image: null
  container_mounts: []
  setup: []
  options: {}
  python: null
  master_addr: null
  max_requeues: 20
# draft.loss is from the default for eagle3.
# draft.depth_decay is from the default for eagle3.
# draft.freeze_head is from the default for eagle3.
# draft.layers is from the target's shape.
# draft.window is from the target's shape.
# draft.intermediate_size is from the target's shape.
# eval.num_draft_tokens is from the default.
# draft.kernels is from the device.

loss: [4.171815395355225, 3.8908157348632812, 3.828488826751709, 3.8008077144622803, 3.784660577774048]
lr: [0.01, 0.00804, 0.0060799999999999995, 0.0041199999999999995, 0.0021599999999999996]
grad_norm: [12.13269228308544, 7.2569414730890704, 2.8331137413264686, 1.4391616945716064, 1.088552880614193]
rounds: 459
config:
  output_dir: outputs/dflash2
  dry_run: false
  recipe: train
  target: {name: target, revision: null, dtype: auto, attention: null, fp8: false, shard: false, trust_remote_code: false}
  engine:
    python: null
    tensor_parallel: 1
    args: []
    start_timeout_s: 3600.0
  data:
    train: train.jsonl
    eval: eval.jsonl
    held_out: 0.0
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
    image_folders: null
    image_hosts: null
    max_image_bytes: 20000000
    max_image_pixels: 50000000
    max_record_pixels: 100000000
    processor_args: {}
    workers: null
    cache_dir: null
  generate: {prompts: null, num_prompts: 20000, output: null, max_new_tokens: 1024, max_prompt_tokens: 256, temperature: 0.0,
    top_p: 1.0, top_k: null, min_p: null, repetition_penalty: null, batch_size: null, server: null, model: null, api_key_env: null,
    concurrency: null, timeout_s: 600.0, retries: 6}
  features: {cache: auto, dir: null, shard_tokens: 8192, kept_tokens: 8192, capture: true, server: null, api_key_env: null,
    timeout_s: 120.0}
  draft:
    method: dflash2
    path: null
    vocab_size: null
    loss_vocab_size: null
    taps: [2, 4, 6, 8, 10]
    growth: null
    layers: 1
    window: 128
    intermediate_size: 48
    fc_norm: false
    norm_output: false
    head_init: target
    freeze_head: true
    attention_init: copying
    depth: 3
    depth_decay: 0.7788007830714049
    chain_top_k: 1
    loss: cross_entropy
    anchor_fraction: 1.0
    chunk_rows: 16384
    kernels: torch
    block: {anchors: 512, mask_token_id: null, markov_rank: 256}
  train: {epochs: 5, max_steps: null, seed: 0, global_batch_size: 31, micro_batch_tokens: 8192, patience: null, exit_after_steps: null,
    max_skipped_steps: 5, exit_margin_s: 180.0, deterministic: false, minutes: null}
  optimizer: {name: muon, lr: 0.01, head_lr: 0.001, schedule: linear, warmup_fraction: 0.02, min_lr_ratio: 0.02, beta1: 0.9,
    beta2: 0.95, eps: 1.0e-08, weight_decay: 0.0, clip_grad: 1.0, muon_momentum: 0.8, muon_steps: 5, muon_balance: 0.5}
  parallel: {name: ddp, sharding: optim_grads_params, overlap: true, device: cpu, timeout_s: 1200.0}
  precision: {name: auto, exp_avg_dtype: fp32, exp_avg_sq_dtype: fp32, initial_loss_scale: 65536.0}
  checkpoint: {every: 500, keep: 2, path: null}
  eval:
    num_draft_tokens: 3
    max_new_tokens: 128
    max_prompts: 256
    batch_size: null
    every: 1000
    temperatures: []
    longest_chain: 7
    draft: null
    baseline: null
    by_file: false
    seen: false
    sample: false
  export: {push_to: null, private: true}
  refresh: {max_new: 100000, max_old: 50000, keep: 2}
  serve: {sample: 1.0, max_gb: 20.0}
  monitor: {server: null, api_key_env: null}
  speedup:
    concurrencies: [1, 8, 32]
    chain_lengths: [1, 3, 5]
    waves: 4
    repeats: 3
    as_logged: false
  plan:
    gpu: null
    concurrency: 8
    cards: {}
  log:
    every: 1
    tensorboard: true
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
    schedule: null

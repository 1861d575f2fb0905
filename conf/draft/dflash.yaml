# DeepSpec's settings. With the target's own head, whole and frozen, both engines serve the draft.
method: dflash
loss: hard_cross_entropy
depth_decay: 0.7788007830714049  # exp(-1/4)
vocab_size: null
freeze_head: true

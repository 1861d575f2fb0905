gpus_per_node: 8

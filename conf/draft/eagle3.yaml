fc_norm: false
norm_output: false

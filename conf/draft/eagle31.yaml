# EAGLE-3.1
fc_norm: true
norm_output: true

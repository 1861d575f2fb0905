# bf16 on a GPU, fp32 on a CPU.
name: auto

name: bf16_precision_aware

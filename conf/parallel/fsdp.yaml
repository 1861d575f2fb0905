name: fsdp

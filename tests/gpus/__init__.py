"""GPUs and NCCL, from data and on the lab."""

"""Llama-shaped models on NVIDIA GPUs, with Triton kernels between their products."""

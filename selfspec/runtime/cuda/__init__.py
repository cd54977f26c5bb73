"""Triton kernels for Llama-shaped layers, and the runner that calls them. Importing these needs Triton."""

"""The CUDA backend gives its rounds a few fixed shapes, and replays each as a graph."""

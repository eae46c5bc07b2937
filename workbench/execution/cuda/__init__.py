"""The CUDA graph executor."""

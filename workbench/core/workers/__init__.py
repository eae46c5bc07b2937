"""Reproduces the notebook's code in a sweep's workers, and records the inputs that a run reads.

Each process of an `AsyncVectorEnv` imports this package too, so it must not import torch.
"""

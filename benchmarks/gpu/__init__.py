"""The engine on one GPU, with random weights. scripts/gpu-check runs it."""

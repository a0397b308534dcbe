"""The scheduler, and what runs its steps: models, kernels and the sampler."""

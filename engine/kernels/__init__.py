"""The back ends that implement a model's ops."""

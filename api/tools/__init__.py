"""Tool calls: how each model family writes them, and how they are forced and read back."""

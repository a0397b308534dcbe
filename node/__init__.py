"""What every node is, whatever its role: an engine loop, its ranks, an HTTP app, membership."""

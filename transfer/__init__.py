"""Moving blocks between nodes: the hand-off's states, the inbox, and each rank's mover."""

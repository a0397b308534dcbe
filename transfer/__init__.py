"""Moving blocks between nodes: the NIXL agent, inbox slots, leases and deadlines."""

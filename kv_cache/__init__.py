"""Block keys, the block pool, one manager per attention type, and the tiers."""

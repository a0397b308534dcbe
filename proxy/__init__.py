"""The front door: node registry, routing, admission and failover. It never imports torch."""

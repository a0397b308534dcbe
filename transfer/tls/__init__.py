"""The encrypted link, which carries KV between ranks that NIXL may not connect."""

"""The OpenAI layer, and the messages between proxies and nodes. It needs no torch."""

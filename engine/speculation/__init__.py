"""Speculative decoding: guess a stream's next tokens, and verify them all in one step."""

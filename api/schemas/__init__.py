"""Turns the JSON Schemas that clients send into ones that llguidance can enforce."""

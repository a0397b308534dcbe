"""Measurements of kvrelay and its peers."""

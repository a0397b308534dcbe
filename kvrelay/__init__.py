"""The command line and the local launcher, which wire the rest together."""

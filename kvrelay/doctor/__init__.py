"""`kvrelay doctor`: checks of a machine and of a running cluster."""

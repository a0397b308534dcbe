"""The operator's page, and the recent past that it shows."""

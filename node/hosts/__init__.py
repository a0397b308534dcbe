"""A node across machines. Host 0 leads: it schedules and serves. The others only run ranks."""

"""Where blocks go to outlive the paged cache: host memory, disk and a remote store."""

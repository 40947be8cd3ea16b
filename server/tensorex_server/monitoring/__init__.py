"""A worker's log and metrics."""

"""Registering host memory, within the locked-memory limit."""

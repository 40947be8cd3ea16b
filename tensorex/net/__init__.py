"""Reaching another process: addresses, authentication, and the session that carries messages."""

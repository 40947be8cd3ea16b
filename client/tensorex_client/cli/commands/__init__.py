"""The commands that talk to a daemon."""

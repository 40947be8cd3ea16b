"""The commands that talk to a daemon, and what all commands share."""

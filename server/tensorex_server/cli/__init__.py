"""The `tensorex` command, and those of its commands that start workers."""

"""The commands of `tensorex`, one to a module."""

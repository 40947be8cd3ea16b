"""Tensor files, for the commands that send and receive them."""

"""Resharding: which bytes of which sources make up the tensors that a `fetch` wants."""

"""Tests that need a verbs device. The host runs them inside a guest."""

"""Verbs devices: finding and opening them, and their queues."""

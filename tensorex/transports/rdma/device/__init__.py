"""Verbs devices: finding and opening them, their queues, and the limit on locked memory."""

"""The calls that users make, which a worker and a client of a daemon share."""

"""The calls that users make, and the connection to a worker that carries them."""

"""A path is one of the reader's devices and one of the holder's. This finds the paths that work,
divides a read among them, and keeps their connections full."""

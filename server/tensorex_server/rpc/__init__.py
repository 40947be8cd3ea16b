"""The worker's gRPC service, and what it does for the peers and clients that call it."""

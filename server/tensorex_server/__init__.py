"""The worker: its values, peers and clients, its gRPC service and its command line."""

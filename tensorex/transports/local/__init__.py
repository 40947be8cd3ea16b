"""What the transports for one host share."""

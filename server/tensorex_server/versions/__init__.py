"""Published versions: keeping them, and reading them from a publisher or a relay."""

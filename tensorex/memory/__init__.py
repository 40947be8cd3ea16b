"""Where bytes live: regions, the pool, staging buffers, and the copies between them."""

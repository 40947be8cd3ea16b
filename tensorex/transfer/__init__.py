"""Moving one value between processes: requesting it, offering it, reading it, acking it."""

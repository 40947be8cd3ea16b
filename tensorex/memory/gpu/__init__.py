"""Device memory. `cuda` makes the CUDA calls, and the rest is tested on a simulated device too."""

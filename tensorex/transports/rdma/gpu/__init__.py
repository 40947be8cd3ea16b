"""GPUDirect: registering GPU memory."""

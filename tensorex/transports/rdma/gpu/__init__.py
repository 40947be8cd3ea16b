"""GPUDirect: finding out whether a NIC can reach a GPU, and registering the GPU's memory."""

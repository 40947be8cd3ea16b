"""QEMU guests with a Soft-RoCE device, so that RDMA tests need no RDMA hardware.

`guest.Guests` is the API for tests; `python -m tests.rdma.lab COMMAND` runs one command.
"""

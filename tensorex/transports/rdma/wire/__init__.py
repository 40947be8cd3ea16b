"""The wire over RDMA, which carries a session's frames and their eager data."""

"""RDMA on hosts with many NICs, which are made up. `tests/rdma` has the real verbs."""

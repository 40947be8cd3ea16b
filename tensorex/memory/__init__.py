"""Where bytes live, and the copies between them.

An allocator has a pool, which cuts slabs into blocks, and some staging buffers. A region is a range
of any memory, with the owner that keeps it valid.
"""

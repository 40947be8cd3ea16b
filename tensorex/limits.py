"""The bounds on what a caller may pass, and on what another process may send."""

from tensorex.quantities import GIB, KIB, MIB

MAX_TEXT = 4096  # characters of a tensor's name, a step or an abort's reason
MAX_WORKERS_PER_CALL = 4096  # in `to` or `src`

MAX_GROUP_SIZE = 1 << 20
MAX_RUN_LENGTH = 253  # characters

MAX_RANK = 64  # NumPy's own
MAX_DEPTH = 100  # containers around a leaf
MAX_LEAVES = 1 << 20  # tensors, scalars and DEADs, each counted wherever it appears
MAX_CONTAINERS = 1 << 20  # dicts, lists and tuples, likewise
MAX_TILES = 1024  # of one leaf, which a strided DTensor has several of
MAX_VALUE_BYTES = 4096 * GIB

# Beyond the allowance, a value's string arrays may take this many times what travels of them.
MAX_STRING_GROWTH = 1024
STRING_ALLOWANCE_BYTES = 256 * MIB

# One read of a published value. A `fetch` makes as many as it needs.
MAX_CHUNK_BYTES = 16 * MIB
MAX_CHUNK_BOXES = 256
# Nobody keeps a copy of a chunk that goes straight from a lender to its reader.
MAX_LENT_CHUNK_BYTES = 128 * MIB

# A value's manifest, part sizes and scalars. With the keys of a send, it must fit in one frame.
MAX_DESCRIPTION_BYTES = 64 * MIB
MAX_FRAME_BYTES = 256 * MIB

MAX_WAITERS = 65_536  # receives that wait at a worker, and calls that one connection has waiting
MAX_CONNECTIONS = 8192  # to the control port, and at most half of `ulimit -n`
MAX_UNAUTHENTICATED = 256  # connections to the data port that have not yet given their secret
MAX_TCP_CONNECTIONS = 64  # that read from one peer
MAX_EXTRA_CONNECTIONS = 128  # of a node. Each has a thread, and all may be unauthenticated at once.
MAX_HEALTH_WATCHES = 64  # beyond these, a watch needs the token
MAX_SCRAPES = 32  # connections to the metrics port
MAX_SCRAPE_REQUEST_BYTES = 16 * KIB
GREETING_SECONDS = 5.0  # for a new connection to say who it is

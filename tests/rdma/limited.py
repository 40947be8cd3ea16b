"""The `tensorex` command under a locked-memory limit: LIMIT FOLDER ARGUMENT...

Its children import from FOLDER first, so a sitecustomize.py there runs in each of them.
"""

import os
import resource
import sys

from tensorex_server.cli.main import main

limit, folder = int(sys.argv.pop(1)), sys.argv.pop(1)
resource.setrlimit(resource.RLIMIT_MEMLOCK, (limit, limit))
os.environ["PYTHONPATH"] = os.pathsep.join([folder, os.environ["PYTHONPATH"]])
main()

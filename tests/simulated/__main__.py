"""The `tensorex` command, with simulated GPUs."""

from tensorex_server.cli import main
from tests.simulated import simulate

with simulate():
    main()

"""The `tensorex` command, with simulated GPUs."""

from tensorex_server.cli.main import main
from tests.simulated import simulate

with simulate():
    main()

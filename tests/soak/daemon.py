"""The `tensorex` command, in a process whose connections can be cut."""

from tensorex_server.cli.main import main
from tests.soak.orders import take_orders

if __name__ == "__main__":
    take_orders()
    main()

"""The protocol, with no I/O: its messages, a value's states, and the rendezvous table."""

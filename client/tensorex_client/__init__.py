"""What talks to a worker daemon: the client, and the commands that use one."""

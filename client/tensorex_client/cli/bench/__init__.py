"""`tensorex bench`: measures the link between two running daemons, with a command beside each."""

"""`tensorex doctor`: which transports work on this machine, found by using them."""

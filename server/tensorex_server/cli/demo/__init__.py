"""`tensorex demo`: moves tensors through two daemons on each transport, and checks them."""

"""What travels between the server and the nodes, and how the server keeps track of it."""

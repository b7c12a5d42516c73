"""What runs on the server: the ServerApp, its round loop and the result."""

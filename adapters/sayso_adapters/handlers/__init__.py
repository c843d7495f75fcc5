"""What runs a contract: a Python function, an HTTP request, or a server's tool."""

"""What callers connect to: adapters for each protocol, with authentication and TLS."""

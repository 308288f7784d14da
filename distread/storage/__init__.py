"""Stores, credentials and transports, and what a request costs."""

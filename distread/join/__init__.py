"""Build tables and probing."""

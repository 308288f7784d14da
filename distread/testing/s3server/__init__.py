"""The simulator's server process.

It runs without its parent package, so it imports only the standard library and, relatively, itself.
It shares cores with the reader that it measures, so it is thrifty: raw sockets, and sendfile.
"""

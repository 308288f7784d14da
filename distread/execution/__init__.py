"""Drives planning and runs slices against a runtime: local, Ray or Dask."""

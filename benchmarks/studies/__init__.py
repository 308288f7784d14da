"""Studies that each answer one question: `python -m benchmarks.studies.NAME`."""

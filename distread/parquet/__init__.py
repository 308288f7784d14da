"""The Parquet format, with no I/O."""

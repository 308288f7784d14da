"""An S3 simulator."""

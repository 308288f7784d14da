"""An S3 simulator on loopback, for tests, examples and benchmarks."""

from distread.testing.s3server.profile import INSTANT, Profile
from distread.testing.simulator import S3Simulator

__all__ = ["INSTANT", "Profile", "S3Simulator"]

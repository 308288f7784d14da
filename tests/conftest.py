"""A simulated S3 for the whole run, a new bucket for each test, and settings that don't leak."""

import os
import uuid
from dataclasses import fields

import pytest

import distread
from distread.settings import Settings
from distread.testing import INSTANT, S3Simulator
from tests.support import Bucket


@pytest.fixture(scope="session")
def simulator(tmp_path_factory):
    """Points this process, and the engines that it starts, at the simulator."""
    with S3Simulator(tmp_path_factory.mktemp("s3")) as server, pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "DISTREAD_"))]:
            patch.delenv(name)
        for name, value in server.environment.items():
            patch.setenv(name, value)
        yield server


@pytest.fixture
def s3(simulator):
    """The simulator with an empty log and no delays."""
    simulator.reset(**INSTANT)
    return simulator


@pytest.fixture
def bucket(s3):
    """No cache has seen it."""
    bucket = Bucket(s3.root / f"b{uuid.uuid4().hex[:12]}")
    yield bucket
    bucket.remove()


@pytest.fixture(autouse=True)
def default_settings():
    yield
    distread.configure(**dict.fromkeys(field.name for field in fields(Settings)))

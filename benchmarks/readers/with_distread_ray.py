"""distread on Ray, started as for the untuned stock reader."""

from ray.data import Dataset

import distread_ray
from benchmarks.jobs import Job
from benchmarks.readers.with_distread import UsesDistread, scan_for
from benchmarks.readers.with_ray import RayReader


class ScanReader(UsesDistread, RayReader):
    def open(self, lake: str, job: Job) -> Dataset:
        return distread_ray.from_scan(scan_for(lake, job))


class SwapReader(UsesDistread, RayReader):
    """The stock code, with only read_parquet changed."""

    def read_parquet(self, url: str) -> Dataset:
        return distread_ray.read_parquet(url)

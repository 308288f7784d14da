"""A pytest plugin under which every `dd.read_parquet` is distread's."""

import distread_dask
from distread_dask.private import expression_dispatch

expression_dispatch.dispatch("pandas").read_parquet = distread_dask.read_parquet

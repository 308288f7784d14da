import ray

import distread
import distread_ray


def test_reads_go_on_after_ray_is_shut_down_and_started_again(simulator, bucket):
    url, table = bucket.write_events()
    for _ in range(2):
        ray.init("local", num_cpus=1, include_dashboard=False, object_store_memory=200 << 20)
        try:
            assert distread.scan(url).to_table().equals(table)
            assert distread_ray.read_parquet(url).count() == len(table)
        finally:
            ray.shutdown()
        assert distread.scan(url).to_table().equals(table)

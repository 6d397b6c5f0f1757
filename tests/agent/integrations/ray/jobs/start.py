import os

import ray


def start_ray(**options):
    if address := os.environ.get("CLUSTER"):
        return ray.init(address=address, _node_ip_address="127.0.0.1", **options)
    return ray.init(
        address="local",
        num_cpus=4,
        include_dashboard=False,
        _node_ip_address="127.0.0.1",
        object_store_memory=100_000_000,
        **options,
    )

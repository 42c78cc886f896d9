"""Run a Ray cluster of two nodes on loopback. Print its address, and stop it when standard input closes."""

import os
import sys

from sb3_ext.experiments.sweeps.ray_backend import LOCAL_ENVIRONMENT, without_api_server

if __name__ == "__main__":
    os.environ.update(LOCAL_ENVIRONMENT)
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    with without_api_server():
        cluster.add_node(num_cpus=1, include_dashboard=False)
    cluster.add_node(num_cpus=1)
    print(cluster.address, os.environ.get("RAY_AUTH_MODE", "disabled"), flush=True)
    sys.stdin.read()
    cluster.shutdown()

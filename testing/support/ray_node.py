"""python -m support.ray_node ADDRESS HEAD CPUS FOLDER: a Ray node, until its input closes.

`ray start` would also run the dashboard's process, which asks cloud metadata services and sends a report even with
usage statistics off.
"""

import sys
from pathlib import Path

from ray._private.node import Node
from ray._private.parameter import RayParams

address, head, cpus, folder = sys.argv[1:]
is_head = head.startswith(f"{address}:")
options = {"gcs_server_port": int(head.rpartition(":")[2])} if is_head else {"gcs_address": head}
if is_head:  # so that a lost node is noticed in seconds
    options["_system_config"] = {
        "health_check_period_ms": 500,
        "health_check_failure_threshold": 4,
        "health_check_timeout_ms": 2000,
    }
Node.start_api_server = lambda *arguments, **options: None
sizes = {"num_cpus": int(cpus), "num_gpus": 0, "object_store_memory": 100 << 20}
quiet = {"include_dashboard": False, "no_monitor": True, "include_log_monitor": False}
node = Node(RayParams(node_ip_address=address, temp_dir=folder, **sizes, **quiet, **options), head=is_head)
Path(folder, "ready").touch()
sys.stdin.read()

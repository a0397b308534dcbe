"""Tables in the shapes that UCX's source prints for GPUs and RDMA, which no test here can run."""

import pytest

from transfer.ucx_routes import UNKNOWN, Operation, Routes

LOG = """
| a inter-node cfg#2 |
| remote memory write by ucp_put*(multi) from cuda/GPU0 to cuda/dev[0] |
| Range   | Description | Config |
|   0..8K | short       | rc_mlx5/mlx5_0:1/path0 |
| 8193..inf | (?) zero-copy | 50% on rc_mlx5/mlx5_0:1/path0 and 50% on rc_mlx5/mlx5_1:1/path0 |
| a inter-node cfg#2 |
| active message by ucp_am_send* from host memory |
| 0..inf | zero-copy | tcp/eth0 |
| a intra-node cfg#1 |
| remote memory read by ucp_get*(multi) into cuda/GPU0 from cuda/dev[0] |
|       0 | copy-out | tcp/lo |
| 1K..inf | zero-copy | cuda_ipc/cuda |
"""
FAR = Operation("a inter-node cfg#2", "write", False, False)
NEAR = Operation("a intra-node cfg#1", "read", False, False)


@pytest.mark.parametrize(
    ("operation", "size", "route"),
    [
        (FAR, 8192, "rc_mlx5/mlx5_0:1 (short)"),
        (FAR, 8193, "rc_mlx5/mlx5_0:1+rc_mlx5/mlx5_1:1 (zero-copy)"),
        (NEAR, 1023, "tcp/lo (copy-out)"),
        (NEAR, 1024, "cuda_ipc/cuda (zero-copy)"),
        (NEAR._replace(direction="write"), 1024, UNKNOWN),
        (NEAR._replace(remote_is_host=True), 1024, UNKNOWN),
    ],
)
def test_a_route_depends_on_connection_direction_memory_and_size(operation, size, route):
    routes = Routes()
    for line in LOG.splitlines():
        routes.read(line)
    assert routes.route(operation, size) == route

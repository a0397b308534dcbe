"""Libraries' own switches that shorten the start of each of the tests' hundreds of processes.

The install test and the tests on a GPU run without them, as users do.
"""

VARIABLES = {
    # UCX takes 0.4 s to hook into mmap, for a cache of registrations that only RDMA and GPUs use.
    "UCX_MEM_EVENTS": "n",
    # Each of these two reads the entry points of every installed package.
    "PYDANTIC_DISABLE_PLUGINS": "__all__",
    "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",
    # The idle threads of numpy and torch spin. --threads still overrides this default.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}

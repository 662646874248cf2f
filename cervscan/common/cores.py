"""How many cores this process may really use."""

import math
import os
from contextlib import suppress
from pathlib import Path

THREADS_VARIABLE = "CERVSCAN_THREADS"  # in the environment, so that worker processes inherit it
_CGROUP = Path("/sys/fs/cgroup")
_QUOTA_AND_PERIOD = (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"])  # v2, v1


def usable_cores() -> int:
    """Count cores within the CPU affinity, a container's quota and `--threads`."""
    cores = os.process_cpu_count() or 1
    cores = min(cores, int(os.environ.get(THREADS_VARIABLE, cores)))
    for names in _QUOTA_AND_PERIOD:
        with suppress(OSError, ValueError):  # the other version, or a quota of "max"
            quota, period = (int(n) for name in names for n in (_CGROUP / name).read_text().split())
            if quota > 0:
                cores = min(cores, math.ceil(quota / period))
    return cores

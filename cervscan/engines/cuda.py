"""Asking the NVIDIA driver for its devices, without loading a framework."""

import ctypes
import sys


def cuda_memories() -> list[int]:
    """Return the bytes of each CUDA device that this process may see."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return []
    count, device, memories = ctypes.c_int(), ctypes.c_int(), []
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return []
    for number in range(count.value):
        size = ctypes.c_size_t()
        driver.cuDeviceGet(ctypes.byref(device), number)
        driver.cuDeviceTotalMem_v2(ctypes.byref(size), device)
        memories.append(size.value)
    return memories


def cuda_device_count() -> int:
    """Count the CUDA devices that this process may see."""
    return len(cuda_memories())

"""See through OpenMP's binding of the main thread, which would pass for the process's share.

With OMP_PROC_BIND or the like, an OpenMP runtime divides the CPUs that it finds into places, and
binds the thread that loads it to the first. The places together are then what the process had.
"""

import functools
import os
from typing import Any

from . import get_mask, set_mask
from .threadpools import load_threadpoolctl

_VARIABLES = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")


def openmp_binds() -> bool:
    return any(map(os.environ.__contains__, _VARIABLES))


def before_openmp_bound(mask: set[int]) -> set[int]:
    return set(_widened(frozenset(mask))) if openmp_binds() else mask


@functools.cache
def _widened(mask: frozenset[int]) -> frozenset[int]:
    threadpoolctl, own = load_threadpoolctl(), get_mask()
    try:
        found = threadpoolctl.ThreadpoolController().select(user_api="openmp").lib_controllers
        divisions = [_places(controller.dynlib) for controller in found]
    finally:
        set_mask(own or ())  # LLVM's binds any thread that speaks to it.
    # A second runtime has only the first one's first place to divide.
    return mask.union(*(place for places in divisions if mask in places[:1] for place in places))


def _places(library: Any) -> list[frozenset[int]]:
    import ctypes

    places = []
    for number in range(
        library.omp_get_num_places() if hasattr(library, "omp_get_num_places") else 0
    ):
        cpus = (ctypes.c_int * library.omp_get_place_num_procs(number))()
        library.omp_get_place_proc_ids(number, cpus)
        places.append(frozenset(cpus))
    return places

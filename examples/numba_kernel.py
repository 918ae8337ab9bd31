"""A compiled kernel that releases the GIL. Unlike `numba.prange`, it leaves the loop running."""

import asyncio

import numba
import numpy as np
from numpy.typing import NDArray

import aiocpu


@numba.njit(nogil=True)
def mandelbrot(out: NDArray[np.int32], first_row: int, end_row: int) -> None:
    height, width = out.shape
    for row in range(first_row, end_row):
        for column in range(width):
            c = complex(3 * column / width - 2, 2 * row / height - 1)
            z, steps = 0j, 0
            while steps < 200 and z.real * z.real + z.imag * z.imag < 4:
                z, steps = z * z + c, steps + 1
            out[row, column] = steps


async def main() -> None:
    expected, image = np.zeros((2, 600, 900), np.int32)
    mandelbrot(expected, 0, len(expected))  # This also compiles it, before any worker needs it.

    def kernel(window: aiocpu.Window) -> None:
        (rows,) = window.ranges
        mandelbrot(image, rows.start, rows.stop)

    async with aiocpu.Runtime() as runtime:
        # The middle rows cost the most. Small chunks let the workers even that out.
        await runtime.parallel_for(kernel, len(image), chunk_size=8)
    np.testing.assert_array_equal(image, expected)
    print("the parallel image matches the serial one")


if __name__ == "__main__":
    asyncio.run(main())

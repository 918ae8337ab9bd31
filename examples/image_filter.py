"""A separable box blur in 2-D tiles, each of which reads a halo and writes only itself."""

import asyncio
from functools import partial

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

import aiocpu

RADIUS = 2
SPAN = 2 * RADIUS + 1

Image = NDArray[np.float32]


def blur_tile(padded: Image, out: Image, window: aiocpu.Window) -> None:
    rows, columns = window.ranges
    height, width = window.shape
    source = padded[rows.start : rows.stop + SPAN - 1, columns.start : columns.stop + SPAN - 1]

    # The first pass goes to this worker's own memory, which is reused from tile to tile.
    across = aiocpu.current_worker().scratch((height + SPAN - 1, width), np.float32)
    across[...] = source[:, :width]
    for shift in range(1, SPAN):
        across += source[:, shift : shift + width]

    target = out[window.slices]
    target[...] = across[:height]
    for shift in range(1, SPAN):
        target += across[shift : shift + height]
    target /= SPAN * SPAN


async def main() -> None:
    image = np.random.default_rng(0).random((1080, 1920), dtype=np.float32)
    padded, blurred = np.pad(image, RADIUS, mode="edge"), np.empty_like(image)
    async with aiocpu.Runtime() as runtime:
        await runtime.parallel_for(
            partial(blur_tile, padded, blurred), image.shape, tile=(128, 512)
        )
    expected = sliding_window_view(padded, (SPAN, SPAN)).mean(axis=(2, 3))
    np.testing.assert_allclose(blurred, expected, rtol=1e-5)
    print("the tiled blur matches the direct one")


if __name__ == "__main__":
    asyncio.run(main())

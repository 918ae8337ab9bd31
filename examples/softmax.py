"""Softmax over the rows of a large array, in cache-sized tiles on every core."""

import asyncio

import numpy as np
from numpy.typing import NDArray

import aiocpu


def softmax(rows: NDArray[np.float32]) -> NDArray[np.float32]:
    weights = np.exp(rows - rows.max(axis=1, keepdims=True))
    return weights / weights.sum(axis=1, keepdims=True)


async def main() -> None:
    logits = np.random.default_rng(0).standard_normal((8192, 1024), dtype=np.float32)
    async with aiocpu.Runtime() as runtime:
        # Tiles are slices along axis 0, so softmax always sees whole rows.
        probabilities = await runtime.map_array(softmax, logits)
    np.testing.assert_allclose(probabilities, softmax(logits), rtol=1e-6)
    print(f"softmax of {logits.nbytes >> 20} MiB matches the direct call")


if __name__ == "__main__":
    asyncio.run(main())

"""Keep a device busy: prepare inputs on the cores next to it, and feed several of its queues.

A pipeline prepares frames, and each of an actor's copies owns one OpenCL queue, with a kernel and
buffers of its own. It needs PyOpenCL and any OpenCL driver. PoCL is one that runs on the CPU.
"""

import argparse
import asyncio
import functools
from collections.abc import Iterator

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

import aiocpu

Frame = NDArray[np.float32]

SHAPE = (360, 640)
EDGES = """
__kernel void edges(__global const float *frame, __global float *out) {
    int y = get_global_id(0), x = get_global_id(1);
    int height = get_global_size(0), width = get_global_size(1);
    float down = frame[min(y + 1, height - 1) * width + x] - frame[max(y - 1, 0) * width + x];
    float across = frame[y * width + min(x + 1, width - 1)] - frame[y * width + max(x - 1, 0)];
    out[y * width + x] = hypot(down, across);
}
"""


def prepare(number: int) -> Frame:
    """In place of decoding a picture: a grey frame, from made-up pixels."""
    pixels = np.random.default_rng(number).integers(0, 256, (*SHAPE, 3), np.uint8)
    return pixels.mean(axis=2, dtype=np.float32) / np.float32(255)


def edges_on_the_cpu(frame: Frame) -> Frame:
    padded = np.pad(frame, 1, mode="edge")
    return np.hypot(padded[2:, 1:-1] - padded[:-2, 1:-1], padded[1:-1, 2:] - padded[1:-1, :-2])


class Queue:
    """A kernel object keeps its arguments, so like the buffers it serves one call at a time."""

    def __init__(self, queue: cl.CommandQueue, program: cl.Program) -> None:
        self._queue, self._kernel = queue, cl.Kernel(program, "edges")
        size = SHAPE[0] * SHAPE[1] * np.dtype(np.float32).itemsize
        self._frame = cl.Buffer(queue.context, cl.mem_flags.READ_ONLY, size)
        self._out = cl.Buffer(queue.context, cl.mem_flags.WRITE_ONLY, size)

    def edges(self, frame: Frame) -> Frame:
        out = np.empty_like(frame)
        cl.enqueue_copy(self._queue, self._frame, frame, is_blocking=False)
        self._kernel(self._queue, SHAPE, None, self._frame, self._out)
        cl.enqueue_copy(self._queue, out, self._out)  # The thread sleeps here, without the GIL.
        return out


def open_queue(context: cl.Context, program: cl.Program) -> Iterator[Queue]:
    with cl.CommandQueue(context) as queue:  # Leaving waits for whatever is still in it.
        yield Queue(queue, program)


def cpus_next_to(device: cl.Device, topology: aiocpu.Topology, address: str | None) -> list[int]:
    """OpenCL has no portable way to name a device's PCI address, so with several, give it."""
    found = [each for each in topology.devices if address in (None, each.address)]
    if address and not found:
        listed = ", ".join(each.address for each in topology.devices) or "none"
        raise SystemExit(f"There is no device at {address}. This machine has: {listed}.")
    is_known = address or (len(found) == 1 and not device.type & cl.device_type.CPU)
    return list(found[0].cpus if is_known else topology.allowed)


async def main(frames: int, queues: int, address: str | None) -> None:
    try:
        context = cl.create_some_context(interactive=False)
    except cl.Error as error:
        raise SystemExit(f"OpenCL has no device: {error}") from None
    program = cl.Program(context, EDGES).build()
    async with aiocpu.Runtime() as runtime:
        cpus = cpus_next_to(context.devices[0], runtime.topology, address)
        factory = functools.partial(open_queue, context, program)
        async with (
            runtime.power(cpus=cpus) as plan,
            runtime.actor(factory, copies=queues, cpus=cpus) as device,
        ):

            async def find_edges(frame: Frame) -> tuple[Frame, Frame]:
                return frame, await device.run(Queue.edges, frame)

            def check(pair: tuple[Frame, Frame]) -> None:
                np.testing.assert_allclose(pair[1], edges_on_the_cpu(pair[0]), atol=1e-5)

            count = await (
                runtime.pipeline(range(frames))
                .map(prepare, concurrency=plan.threads)
                .map(find_edges, concurrency=2 * queues)  # One more waits for each queue.
                .map(check)
                .run()
            )
    print(
        f"{count} frames through {queues} queues of {context.devices[0].name}: each matches NumPy"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", type=int, default=100)
    parser.add_argument("--queues", type=int, default=3)
    parser.add_argument("--address", help="the device's PCI address, from `aiocpu topology`")
    asyncio.run(main(**vars(parser.parse_args())))

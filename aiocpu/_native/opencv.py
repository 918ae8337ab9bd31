"""OpenCV. It counts the cores once, on the first thread to ask, and has one pool for the process.

Its size is left alone, since `setNumThreads` stops the pool under a running operation. The pool
serves one caller at a time, and the others work alone, so it adds little to a busy machine.
"""

from types import ModuleType

from .adapter import Library


class OpenCV(Library):
    name = "OpenCV"

    def __init__(self, cv2: ModuleType) -> None:
        self._cv2 = cv2
        self._started = 1

    def greet(self) -> None:
        self._cv2.getNumThreads()

    def lacks_threads(self, count: int) -> bool:
        return bool(self._cv2.getNumThreads() > self._started)

    def start_threads(self, count: int) -> None:
        import numpy

        self._started = self._cv2.getNumThreads()
        image = numpy.zeros((512, 512), numpy.uint8)  # enough for it to split the work
        self._cv2.resize(image, (768, 768), interpolation=self._cv2.INTER_NEAREST)

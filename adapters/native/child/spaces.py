"""Raw memory, on the host and on a GPU."""

import ctypes
import re
from contextlib import suppress
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint16, c_void_p
from pathlib import Path


class Harm(Exception):
    """After this, the process cannot be trusted."""


class Host:
    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None)

    def allocate(self, size: int) -> int:
        pointer = c_void_p()
        if self._libc.posix_memalign(byref(pointer), c_size_t(256), c_size_t(size)):
            raise MemoryError
        return pointer.value or 0

    def free(self, address: int) -> None:
        self._libc.free(c_void_p(address))

    def fill(self, address: int, size: int, pattern: bytes) -> None:
        ctypes.memmove(address, pattern * (size // 2 + 1), size)

    def write(self, address: int, content: bytes) -> None:
        ctypes.memmove(address, content, len(content))

    def read(self, address: int, size: int) -> bytes:
        return ctypes.string_at(address, size)

    def wait(self) -> None:
        """Until all queued work is done."""

    def start_counting(self) -> int:
        """The bytes that are in use now."""
        with suppress(AttributeError):
            self._libc.malloc_trim(0)
        self.peak()
        return self.peak()

    def peak(self) -> int:
        """The most that was resident since this was last asked, or 0 if the system does not say."""
        with suppress(OSError):
            kilobytes = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
            Path("/proc/self/clear_refs").write_text("5")
            return 1024 * sum(map(int, kilobytes))
        return 0


class Cuda(Host):
    """Through the driver, in the primary context, which the CUDA runtime inside the library uses too."""

    _OUT_OF_MEMORY = 2
    _CAPABILITY = (75, 76)

    def __init__(self, index: int) -> None:
        try:
            self._driver = ctypes.CDLL("libcuda.so.1")
        except OSError:
            raise Harm("found no NVIDIA driver (libcuda.so.1)") from None
        self._device = c_int()
        self._call("cuInit", 0)
        self._call("cuDeviceGet", byref(self._device), index)

    def architecture(self) -> str:
        digits = [c_int(), c_int()]
        for digit, attribute in zip(digits, self._CAPABILITY, strict=True):
            self._call("cuDeviceGetAttribute", byref(digit), attribute, self._device)
        return f"sm_{digits[0].value}{digits[1].value}"

    def make_current(self) -> None:
        context = c_void_p()
        self._call("cuDevicePrimaryCtxRetain", byref(context), self._device)
        self._call("cuCtxSetCurrent", context)

    def _call(self, function: str, *args: object) -> None:
        code, text = getattr(self._driver, function)(*args), c_char_p()
        if code == self._OUT_OF_MEMORY:
            raise MemoryError
        if code:
            self._driver.cuGetErrorString(code, byref(text))
            raise Harm(f"met CUDA error {code}: {(text.value or b'unknown').decode()}")

    def allocate(self, size: int) -> int:
        pointer = c_void_p()
        self._call("cuMemAlloc_v2", byref(pointer), c_size_t(max(size, 1)))
        return pointer.value or 0

    def free(self, address: int) -> None:
        self._call("cuMemFree_v2", c_void_p(address))

    def fill(self, address: int, size: int, pattern: bytes) -> None:
        word = c_uint16(int.from_bytes(pattern, "little"))
        self._call("cuMemsetD16_v2", c_void_p(address), word, c_size_t(size // 2))
        self.wait()

    def write(self, address: int, content: bytes) -> None:
        self._call("cuMemcpyHtoD_v2", c_void_p(address), content, c_size_t(len(content)))
        self.wait()  # the library's streams need not wait for ours

    def read(self, address: int, size: int) -> bytes:
        content = ctypes.create_string_buffer(size)
        self._call("cuMemcpyDtoH_v2", content, c_void_p(address), c_size_t(size))
        return content.raw

    def wait(self) -> None:
        self._call("cuCtxSynchronize")

    def start_counting(self) -> int:
        return self.peak()

    def peak(self) -> int:
        """The driver keeps no peak, and says only what the whole GPU holds now."""
        free, total = c_size_t(), c_size_t()
        self._call("cuMemGetInfo_v2", byref(free), byref(total))
        return total.value - free.value

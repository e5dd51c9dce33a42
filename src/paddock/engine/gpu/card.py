"""The device that the kernels run on. Everything that only a real card runs is in this file.

Under `TRITON_INTERPRET=1` the CPU stands in for the card, with the same buffers and launches.
"""

import os
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
import triton
from numpy.typing import NDArray
from torch import Tensor

from paddock.errors import ConfigurationError, OutOfMemoryError

ALIGNMENT = 16  # values, so that the compiler may load whole vectors

# Triton's interpreter keeps its state in globals.
_LAUNCHING = threading.Lock()


class Launch:
    """A kernel with its grid and all its arguments."""

    def __init__(self, kernel: Any, grid: tuple[int, ...], **arguments: object) -> None:
        self.kernel, self.grid = kernel, grid
        # Left to itself, the compiler may fuse a product and a sum in one kernel and not another.
        self.arguments = arguments | {"enable_fp_fusion": False}


@dataclass(frozen=True)
class Card:
    device: torch.device
    name: str
    operand: torch.dtype  # of float products, and of the KV cache
    processors: int
    shared_bytes: int  # for one program
    tiles_agree: bool = False  # whether float products were seen to give the same bits in any tile

    @classmethod
    def open(cls, device: str) -> Self:
        os.environ["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # so that its numbers are nvidia-smi's
        try:
            found = torch.cuda.get_device_properties(device)
        except (RuntimeError, AssertionError) as error:
            raise ConfigurationError(
                f"PyTorch {torch.__version__} cannot use {device} ({error}). Install a build of "
                "it that suits the driver, or use --devices cpu."
            ) from None
        torch.cuda.set_device(device)  # or the first card would get a context of this process too
        return cls(
            torch.device(device),
            found.name,
            torch.bfloat16,
            found.multi_processor_count,
            found.shared_memory_per_block_optin,  # type: ignore[attr-defined]
        )

    @classmethod
    def interpreter(cls) -> Self:
        """Its products are in float32, because it gets those of bfloat16 wrong."""
        from triton.runtime.interpreter import TensorHandle
        from triton.runtime.interpreter import interpreter_builder as builder

        def dot(left: Any, right: Any, sums: Any, *_: object) -> Any:
            """Its own uses BLAS, where on some processors a row's bits depend on its place."""
            product = np.einsum("...ik,...kj", left.data, right.data, dtype=sums.data.dtype)
            return TensorHandle(product + sums.data, sums.dtype.scalar)

        builder.create_dot = dot
        # It would spend a quarter of its time on checks that only a debugger looks at.
        builder.options = replace(builder.options, sanitize_overflow=False)
        return cls(torch.device("cpu"), "Triton's interpreter", torch.float32, 1, 2**20)

    @property
    def is_real(self) -> bool:
        return self.device.type == "cuda"

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Every thread starts on the first card, and Triton launches on the current one."""
        try:
            with torch.cuda.device(self.device) if self.is_real else nullcontext():
                yield
        except torch.OutOfMemoryError:
            raise OutOfMemoryError(
                f"The GPU ({self.name}) ran out of memory. Try again, stop what else is using it, "
                "or lower --kv-cache-mb to leave more for the arithmetic."
            ) from None
        except triton.TritonError as error:
            raise ConfigurationError(
                f"Triton {triton.__version__} cannot run this model's kernels on {self.name} "
                f"({str(error)[-300:]}). Use --backend vllm, or --devices cpu."
            ) from error

    def limit_memory(self, most_bytes: int) -> None:
        if self.is_real:
            total = torch.cuda.get_device_properties(self.device).total_memory
            torch.cuda.set_per_process_memory_fraction(min(most_bytes / total, 1.0), self.device)

    def zeros(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=self.device)

    def tensor(self, array: NDArray[Any]) -> Tensor:
        """A copy on the card, for what is large or made once."""
        return torch.tensor(np.ascontiguousarray(array), device=self.device)

    def upload(self, array: NDArray[Any]) -> Tensor:
        """A copy that does not wait for the card. PyTorch keeps the pinned one until it is read."""
        if not self.is_real:
            return self.tensor(array)
        return torch.from_numpy(array).pin_memory().to(self.device, non_blocking=True)

    def download(self, tensors: Sequence[Tensor]) -> Callable[[], list[NDArray[Any]]]:
        """Starts copies. The function waits for them, but not for work that is queued later."""
        copies = [tensor.to("cpu", non_blocking=True, copy=True) for tensor in tensors]
        done = torch.cuda.current_stream().record_event() if self.is_real else None

        def wait() -> list[NDArray[Any]]:
            if done is not None:
                done.synchronize()
            return [copy.numpy() for copy in copies]

        return wait

    def run(self, launches: Sequence[Launch]) -> None:
        with _LAUNCHING, nullcontext() if self.is_real else _without_numpy_warnings():
            for launch in launches:
                launch.kernel[launch.grid](**launch.arguments)

    def record(self, launches: Sequence[Launch]) -> Callable[[], None]:
        """A function that runs them all as one CUDA graph. They are run once now, too."""
        if not self.is_real:
            return lambda: self.run(launches)
        self.run(launches)  # which compiles and loads the kernels, as a capture may not
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            self.run(launches)
        return graph.replay

    def reserved_bytes(self) -> tuple[int, int] | None:
        """What the card has given this process, now and at most."""
        if not self.is_real:
            return None
        return torch.cuda.memory_reserved(self.device), torch.cuda.max_memory_reserved(self.device)


@contextmanager
def _without_numpy_warnings() -> Iterator[None]:
    """A step's padding holds any values, and a card computes with those in silence."""
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        yield

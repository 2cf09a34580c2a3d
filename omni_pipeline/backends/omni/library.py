"""The shim, through ctypes, which releases the GIL for the length of each call."""

from __future__ import annotations

import ctypes
import logging
import os
import threading
import weakref
from ctypes import POINTER, byref, c_char_p, c_int, c_void_p
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from omni_pipeline.backends.omni.build import GGML_VERSION, REVISION, Build
from omni_pipeline.backends.omni.one_ggml import claim_ggml
from omni_pipeline.devices.ascend.process import SOURCE_CANN
from omni_pipeline.devices.ggml import ggml_name
from omni_pipeline.errors import OmniError
from omni_pipeline.runtime.placement import Placement
from omni_pipeline.text import one_line

_log = logging.getLogger(__name__)
_loading = threading.local()


class _FloatArray(ctypes.Structure):
    """A numpy array as the shim takes it."""

    _fields_ = (("data", c_void_p), ("shape", ctypes.c_int64 * 4))
    dtype: ClassVar[type] = np.float32

    @classmethod
    def from_param(cls, array: NDArray[Any]) -> Self:
        if array.dtype != cls.dtype or not array.flags.c_contiguous:
            raise TypeError(f"needs a contiguous array of {cls.dtype.__name__}")
        return cls(array.ctypes.data, (1,) * (4 - array.ndim) + array.shape)


class _IntArray(_FloatArray):
    dtype = np.int32


_Log = ctypes.CFUNCTYPE(None, c_char_p)
_OPEN = (POINTER(c_void_p), c_char_p, c_int, c_char_p)
SIGNATURES: dict[str, tuple[Any, ...]] = {
    "start": (_Log, POINTER(c_char_p)),
    "close": (c_void_p,),
    "vision_open": _OPEN,
    "vision_encode": (c_void_p, _FloatArray, _FloatArray),
    "audio_open": _OPEN,
    "audio_encode": (c_void_p, _FloatArray, _FloatArray),
    "audio_reset": (c_void_p,),
    "decoder_open": (*_OPEN, *[c_int] * 5),
    "decoder_tokenize": (c_void_p, c_char_p, c_int, _IntArray, POINTER(c_int)),
    "decoder_feed": (c_void_p, _FloatArray, c_int, c_int),
    "decoder_logits": (c_void_p, _FloatArray),
    "decoder_hidden": (c_void_p, _FloatArray),
    "decoder_forget": (c_void_p, c_int, c_int),
    "decoder_reset": (c_void_p,),
    "flow_open": (*_OPEN, c_char_p, c_char_p),
    "flow_voice": (c_void_p, c_int, *[_FloatArray] * 5),
    "flow_run": (c_void_p, _IntArray, _FloatArray, c_int, _FloatArray),
    "flow_reset": (c_void_p,),
    "vocoder_open": _OPEN,
    "vocoder_run": (c_void_p, *[_FloatArray] * 4),
}


@_Log  # type: ignore[untyped-decorator]
def _on_log(text: bytes) -> None:
    line = text.decode(errors="replace").strip()
    if line.strip("."):  # not the dots that show a load's progress
        _log.debug("%s", line)
        getattr(_loading, "log", []).append(line)


class Library:
    """The loaded shim, and the devices that its ggml has found."""

    def __init__(self, build: Build, shim: Path) -> None:
        self._build = build
        claim_ggml(build.libraries)
        try:
            if build.device_kind == "npu":
                ctypes.CDLL("libascendcl.so", os.RTLD_GLOBAL)  # libomni calls it without linking it
            native = ctypes.CDLL(str(shim))
        except OSError as error:
            advice = f"; {SOURCE_CANN}" if build.device_kind == "npu" else ""
            raise OmniError(f"cannot load the build in {build.libraries}: {error}{advice}") from None
        self._functions = {name: getattr(native, f"op_{name}") for name in SIGNATURES}
        for name, function in self._functions.items():
            function.argtypes = SIGNATURES[name]
            function.restype = c_char_p

        facts = c_char_p()
        self.call("start", _on_log, byref(facts))
        version, *devices = (facts.value or b"").decode(errors="replace").split("\n")
        if version != GGML_VERSION:
            raise OmniError(f"{build.libraries} was built from another revision (ggml {version}): use {REVISION}")
        self.devices = dict(line.split("\t", 1) for line in devices)  # descriptions, by ggml's names

    def call(self, name: str, *arguments: object) -> None:
        if cause := self._functions[name](*arguments):
            raise OmniError(f"llama.cpp-omni: {one_line(cause.decode(errors='replace'))}")

    def device(self, placement: Placement) -> bytes:
        if (name := ggml_name(placement.device).upper()) not in self.devices:
            found = ", ".join(self.devices)
            raise OmniError(
                f"device {placement.device}: the build in {self._build.libraries} has no {name}, only {found}"
            )
        return name.encode()


def require_only_seat(seat: int) -> None:
    if seat != 0:
        raise OmniError(f"the omni backend has one seat, and was asked for seat {seat}")


class ShimObject:
    """One of the shim's objects. Close it on the thread that opened it."""

    def __init__(self, library: Library, kind: str, placement: Placement, path: Path, *more: object) -> None:
        self._library = library
        self._kind = kind
        self._handle = c_void_p()
        device = library.device(placement)
        self._load_log: list[str] = []
        _loading.log = self._load_log
        try:
            library.call(f"{kind}_open", byref(self._handle), device, placement.threads, bytes(path), *more)
        except OmniError as error:
            raise OmniError(f"{path}: {error}") from None
        finally:
            del _loading.log
        self._free = weakref.finalize(self, library.call, "close", self._handle)
        self._free.atexit = False  # a stage's thread may still be inside it

    def close(self) -> None:
        self._free()

    def _call(self, action: str, *arguments: object) -> None:
        if not self._free.alive:
            raise OmniError(f"the {self._kind} module is closed")
        self._library.call(f"{self._kind}_{action}", self._handle, *arguments)

"""A stand-in for torch_npu over the ACL double. It holds no tensors, so only the decoders can run on it.

Started as a program, it runs an omni-pipeline command whose llama.cpp has the ggml-cann named by CANN_BACKEND.
"""

import ctypes
import os
import sys
from types import SimpleNamespace


def _add_to_torch():
    import torch

    acl = ctypes.CDLL(os.environ["ASCEND_TOOLKIT_HOME"] + "/lib64/libascendcl.so")

    def device_count():
        count = ctypes.c_uint32()
        acl.aclrtGetDeviceCount(ctypes.byref(count))
        return count.value

    def init():
        assert acl.aclInit(None) == 0, "something started ACL before torch_npu"

    def set_device(device):
        assert acl.aclrtSetDevice(int(str(device).removeprefix("npu:"))) == 0

    torch.npu = SimpleNamespace(
        device_count=device_count,
        init=init,
        set_device=set_device,
        set_compile_mode=lambda jit_compile: None,
        config=SimpleNamespace(),
    )


def _run_command():
    import llama_cpp

    from omni_pipeline.commands import main

    # A build with CANN on registers the backend at this same moment.
    start, done = llama_cpp.llama_backend_init, []

    def start_with_cann():
        if not done:
            load = llama_cpp.llama_cpp._lib.ggml_backend_register
            backend = ctypes.CDLL(os.environ["CANN_BACKEND"])
            backend.ggml_backend_cann_reg.restype = ctypes.c_void_p
            done.append(load(ctypes.c_void_p(backend.ggml_backend_cann_reg())))
        start()

    if "CANN_BACKEND" in os.environ:
        llama_cpp.llama_backend_init = start_with_cann
    sys.exit(main())


if __name__ == "__main__":
    _run_command()
else:
    _add_to_torch()

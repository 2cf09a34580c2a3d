"""A program: SOURCE TARGET Q8_0|Q4_0 THREADS. It imports nothing of ours, so it runs from any installation."""

from __future__ import annotations

import os
import sys

import llama_cpp


def quantise(source: str, target: str, kind: str, threads: str) -> int:
    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype, params.nthread = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}"), int(threads)
    # These two lose most by four bits, and llama.cpp's own choice for them is a K-quant.
    params.output_tensor_type = params.token_embedding_type = llama_cpp.GGML_TYPE_Q8_0
    return int(llama_cpp.llama_model_quantize(os.fsencode(source), os.fsencode(target), params))


if __name__ == "__main__":
    sys.exit(quantise(*sys.argv[1:]))

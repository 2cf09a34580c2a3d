"""A folder that passes for a built llama.cpp-omni tree."""

import shutil
import subprocess

SESSION = "// ggml_backend_cann_init fm_cfm_noise_chunk ::streamSession { ggml_context *"
FILES = {
    "tools/omni/omni.h": "",
    "tools/omni/vision.h": "// vision_image_encode",
    "tools/omni/audition.h": "// audition_whisper_clear_kv_cache",
    "tools/omni/token2wav/token2wav-impl.h": "// init_from_host_caches",
    "tools/omni/token2wav/token2wav-impl.cpp": SESSION,
    "ggml/CMakeLists.txt": "MAJOR 0)\nMINOR 13)\nPATCH 1)",
    "build/CMakeCache.txt": "CMAKE_BUILD_TYPE:STRING=Release",
}


def write_tree(root):
    for name, text in FILES.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    empty = root / "build/bin/libomni.so"
    empty.parent.mkdir()
    subprocess.run(["c++", "-shared", "-x", "c++", "/dev/null", "-o", empty], check=True)
    for name in ("llama", "ggml", "ggml-base", "ggml-cpu"):
        shutil.copy(empty, empty.with_name(f"lib{name}.so"))
    return root

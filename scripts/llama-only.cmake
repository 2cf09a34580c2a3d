# llama-cpp-python forces on llama.cpp's "common" library, which its bindings never load and
# which takes longer to compile than everything they do load.
set(LLAMA_BUILD_COMMON OFF)

# Shortens the build. ggml, which does all the arithmetic, keeps llama.cpp's own optimisation.

# llama-cpp-python forces on llama.cpp's "common" library, which its bindings never load and
# which takes longer to compile than everything they do load.
set(LLAMA_BUILD_COMMON OFF)

# Nobody reads the warnings, and looking for them takes time.
set(LLAMA_ALL_WARNINGS OFF CACHE BOOL "")

# Moves the files of `remaining` that match `pattern` into one source file of libllama, so that their
# headers and templates are compiled once. Further arguments are compiler options.
function(compile_together name pattern)
    set(files ${remaining})
    list(FILTER files INCLUDE REGEX "^(${pattern})\\.cpp$")
    list(REMOVE_ITEM remaining ${files})
    set(remaining ${remaining} PARENT_SCOPE)

    list(TRANSFORM files REPLACE ".+" "#include \"${PROJECT_SOURCE_DIR}/src/\\0\"\n")
    set(source "${PROJECT_BINARY_DIR}/together/${name}.cpp")
    file(WRITE "${source}" ${files})
    target_sources(llama PRIVATE "${source}")
    set_source_files_properties("${source}" TARGET_DIRECTORY llama PROPERTIES COMPILE_OPTIONS "${ARGN}")
endfunction()

function(shorten_build)
    set_target_properties(vendor-hash PROPERTIES EXCLUDE_FROM_ALL ON)  # only llama.cpp's tools link it

    file(GLOB remaining RELATIVE "${PROJECT_SOURCE_DIR}/src" src/*.cpp src/models/*.cpp)
    set_target_properties(llama PROPERTIES SOURCES "" UNITY_BUILD OFF)

    # Optimised: whatever runs in a step or in tokenising. It is bookkeeping, with no arithmetic to vectorise.
    # These come first, because the linker keeps the first copy of an inline function.
    compile_together(step "llama-(adapter|batch|context|cparams|graph|hparams|impl|io)" -O2)
    compile_together(cache "llama-(kv-cache|kv-cache-iswa|memory)" -O2)
    compile_together(vocabulary "llama-vocab" -O2)
    compile_together(unicode "unicode" -O2)
    # MiniCPM-o's LLM is a qwen3; its TTS and lite's LLM are llamas; minicpm takes granite's graph.
    compile_together(our-models "models/(granite|llama|minicpm|qwen3)" -O2)
    # These move whole tensors, but leave the work to the kernel and to ggml.
    compile_together(loader "llama-(mmap|model-loader|quant)" -O1)

    # Not optimised: tables, a model's set-up, other architectures' special caches, and the samplers,
    # grammars and chat templates, which we never call.
    compile_together(rest "[^/]*" -O0)
    # Nor the other architectures, whose files describe a graph and compute nothing.
    # They are in three groups because some define the same static names.
    compile_together(models-a-f "models/[a-f].*" -O0)
    compile_together(models-g-l "models/[g-l].*" -O0)
    compile_together(models-m-z "models/.*" -O0)

    # The bindings load libllama globally. Were its unoptimised copies of the standard library's
    # templates exported, ggml, torch and onnxruntime would call them in place of their own.
    if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
        set(exports "${PROJECT_BINARY_DIR}/together/exports.map")
        file(WRITE "${exports}" "{ local: _ZS*; _ZNS*; _ZNKS*; _ZN*9__gnu_cxx*; };\n")
        target_link_options(llama PRIVATE "LINKER:--version-script=${exports}")
    endif()
endfunction()

cmake_language(DEFER CALL shorten_build)  # once llama.cpp has defined its targets

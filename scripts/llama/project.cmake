# What set-up changes in the build of llama-cpp-python 0.3.38. CMake reads this inside llama.cpp's project().

include("${CMAKE_CURRENT_LIST_DIR}/shorter.cmake")

option(OMNI_PRODUCTS "Put omni_pipeline's matrix products in front of ggml's" ON)
set(OMNI_PRODUCTS_SOURCE "${CMAKE_CURRENT_LIST_DIR}/products.cpp")

# ggml offers every product to llamafile_sgemm first. Ours takes that name, and passes on what it has no kernel for.
function(add_products)
    if(OMNI_PRODUCTS AND GGML_LLAMAFILE AND TARGET ggml-cpu AND CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
        set_property(SOURCE "${PROJECT_SOURCE_DIR}/ggml/src/ggml-cpu/llamafile/sgemm.cpp" TARGET_DIRECTORY ggml-cpu
                     APPEND PROPERTY COMPILE_DEFINITIONS llamafile_sgemm=ggml_own_sgemm)
        target_sources(ggml-cpu PRIVATE "${OMNI_PRODUCTS_SOURCE}")
    endif()
endfunction()

cmake_language(DEFER CALL add_products)  # once llama.cpp has defined its targets

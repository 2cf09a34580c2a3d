"""What is particular to Ascend: npu-smi, CANN, and ggml-cann with its patches."""

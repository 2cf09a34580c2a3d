"""`sparse_attention`: InfLLM-V2, in which each query attends to a few blocks of keys that it picks itself."""

"""What any language model needs: a decoder, a tokenizer, a context window, sampling and a chat's history."""

"""Opening a GGUF file as an optimised `transformers` model."""

"""One decoder for Qwen3, Qwen2 and Llama, and the Hugging Face folders that store it."""

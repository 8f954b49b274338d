"""The policy and its two back ends, LoRA, tokenizers and chat templates, and Hugging Face folders."""

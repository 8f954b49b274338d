"""The arithmetic of decoding and of the update, as pure functions. Each fast kernel has a reference in torch."""

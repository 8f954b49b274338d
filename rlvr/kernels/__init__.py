"""The arithmetic of a decode step, as pure functions of fixed shape that never wait for the host."""

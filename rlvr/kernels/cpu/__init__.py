"""C kernels for sampling and the update in float32, built for this very CPU when a run starts.

The threads share the work but never a sum, so results depend neither on their number nor on the other rows.
"""

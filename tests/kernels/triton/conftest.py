from importlib.util import find_spec

from tests.kernels.triton.fixtures import generator, kernels_run  # noqa: F401

collect_ignore_glob = [] if find_spec("triton") else ["test_*.py"]

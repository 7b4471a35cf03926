import gc

from hypothesis import settings

import tests.gpu.device  # noqa: F401  It chooses Triton's interpreter before Triton is imported.

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")


def pytest_collection_finish():
    """Compilers make many objects, and each collection would walk every framework's too."""
    gc.freeze()
    gc.set_threshold(50_000)

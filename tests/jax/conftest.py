import jax
import pytest


@pytest.fixture(autouse=True)
def quick_compilation():
    """LLVM's optimisations take most of these tests' time. XLA's own rewrites still run."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)

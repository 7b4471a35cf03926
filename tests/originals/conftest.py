from importlib.util import find_spec

if find_spec("jax"):
    from tests.jax.conftest import quick_compilation  # noqa: F401

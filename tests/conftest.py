import jax
import pytest

pytest.register_assert_rewrite("brute", "support")


@pytest.fixture(autouse=True)
def global_precision_is_untouched():
    """Tests run with x64 off, as users do, and nothing may leave it on."""
    yield
    assert not jax.config.jax_enable_x64


@pytest.fixture(autouse=True, scope="module")
def compiled_code_is_released():
    """What the tests compile for themselves would otherwise use up the process's memory maps."""
    yield
    jax.clear_caches()

"""Compilation, and the thread-local settings under which compiled code runs."""

import contextlib
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec
from threadpoolctl import ThreadpoolController

_SETTINGS: tuple[Any, ...] = (
    jax.enable_x64,
    jax.default_device,
    jax.default_matmul_precision,
    jax.default_prng_impl,
    jax.threefry_partitionable,
    jax.numpy_dtype_promotion,
    jax.numpy_rank_promotion,
    jax.debug_nans,
    jax.debug_infs,
    jax.log_compiles,
)


def bind_jax_config(function: Callable) -> Callable:
    """`function`, which wherever it is called runs under the settings that hold here and now."""
    values = [setting.value for setting in _SETTINGS]

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        with contextlib.ExitStack() as stack:
            for setting, value in zip(_SETTINGS, values, strict=True):
                if setting.value != value:
                    stack.enter_context(setting(value))
            return function(*args)

    return call


def get_full_precision() -> str:
    """The `precision` at which a matrix product keeps every bit of its operands.

    A GPU's default keeps 10 bits of mantissa. A CPU's keeps all, and "highest" makes its
    matrix-vector products six times slower.
    """
    return "default" if jax.default_backend() == "cpu" else "highest"


_compiler = ThreadPoolExecutor(1)


def jit_program(
    function: Callable, static: tuple[str, ...] = (), optimization_level: int | None = None
) -> Any:
    """`jax.jit` for a function whose first argument has a `mesh`, the one its data are sharded on.

    Results are then replicated, so that every process can read them. At XLA's `optimization_level` 1
    the sampler runs as fast as at the default, and compiles a fifth sooner. A program that users may
    call under their own `jit` cannot set it.
    """

    @functools.wraps(function)
    def call_replicated(first: Any, *args: Any, **kwargs: Any) -> Any:
        # `draw_key` makes keys of this one generator.
        with (
            jax.default_matmul_precision(get_full_precision()),
            jax.default_prng_impl("threefry2x32"),
        ):
            result = function(first, *args, **kwargs)
        if first.mesh is None:
            return result
        return jax.lax.with_sharding_constraint(result, NamedSharding(first.mesh, PartitionSpec()))

    options = (
        None
        if optimization_level is None
        else {"xla_backend_optimization_level": optimization_level}
    )
    return jax.jit(call_replicated, static_argnames=static, compiler_options=options)


def compile_async(function: Any, *args: Any, **kwargs: Any) -> Callable[[], object]:
    """Trace a `jit_program` function now, and compile it on another core.

    The result waits for the compiler. A call of the function then finds its program in JAX's cache.
    """
    try:
        return _compiler.submit(bind_jax_config(function.lower(*args, **kwargs).compile)).result
    except (ValueError, NotImplementedError):  # no gradient, which the pilot will find out
        return lambda: None


# BLAS threads gain nothing on matrices this small, and their spinning starves XLA's: on a busy
# machine that makes L-BFGS ten times slower.
limit_blas_threads = ThreadpoolController().wrap(limits=1, user_api="blas")

"""Distribution objects as a static template and a list of arrays.

NumPyro's own pytrees will not do: they drop the attributes that a subclass does not declare, and
hold some arrays as static data. The methods of a user's distribution class are user code, so they
are traced once, like the model.
"""

import contextlib
import functools
import math
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import constraints
from numpyro.distributions.transforms import AffineTransform, Transform

from .density import WRAPPERS, is_discrete
from .graph import Graph, GraphExtractor, hash_array, replay_graph
from .numpyro_private import get_validation_state

# NumPyro compares these constraints by identity.
_SINGLETONS = {id(v) for v in vars(constraints).values() if isinstance(v, constraints.Constraint)}
_PLAIN_TYPES = (type(None), bool, int, str, slice, np.bool_, np.integer, np.dtype)


class Leaf(NamedTuple):
    position: int


class Static(NamedTuple):
    """A value that is compiled in. Values with one `fingerprint` are interchangeable."""

    value: Any
    fingerprint: str

    def __repr__(self) -> str:
        return self.fingerprint


class Node(NamedTuple):
    """A container, or an object with these attributes."""

    kind: type
    children: dict[Any, Any]


class TracedMethod(NamedTuple):
    """A traced method of at most one argument, which has the shape and dtype `argument`."""

    graph: Graph
    digest: str
    argument: jax.ShapeDtypeStruct | None
    is_x64: bool

    def __repr__(self) -> str:
        return self.digest


class UserDistributionTemplate(NamedTuple):
    """A distribution that runs user code, with each traced method and the template of its arrays."""

    node: Node
    methods: dict[str, tuple[TracedMethod, Node]]

    def __repr__(self) -> str:  # a class that is defined inside the model is new at each call
        return f"{self.node.kind.__qualname__}{self.node.children}{self.methods}"


def _is_numpyro(value: object) -> bool:
    return type(value).__module__.startswith("numpyro.")


def _make_static(value: Any) -> Static:
    if isinstance(value, np.ndarray | jax.Array):
        return Static(np.array(value), hash_array(value))
    return Static(value, repr(value))


def _is_concrete(value: object) -> bool:
    return not isinstance(value, jax.core.Tracer)


def _get_attributes(value: Any) -> dict[str, Any]:
    """An object's attributes, in which those that NumPyro needs concrete are `Static`."""
    attributes = {k: None if isinstance(v, weakref.ref) else v for k, v in vars(value).items()}
    if isinstance(value, AffineTransform):  # the sign of its scale decides its codomain
        if _is_concrete(value.scale) and np.all(np.less(value.scale, 0)):
            attributes["scale"] = _make_static(value.scale)
    elif isinstance(value, dist.Distribution):
        attributes |= get_validation_state(value)
        if attributes.get("total_count_max", 0) is None and _is_concrete(value.total_count):
            # Rounded up, so that similar data share a program.
            attributes["total_count_max"] = 1 << int(np.max(value.total_count)).bit_length()
    return attributes


class Flattener:
    """Makes templates, and collects their `leaves`. `is_latent` keeps a finite support static."""

    def __init__(self, leaves: list, is_latent: bool = False) -> None:
        self.leaves, self._is_latent = leaves, is_latent
        self._has_user_code = False

    def flatten(self, value: Any, observed: Any = None) -> Any:
        """`observed` is the value of the site whose distribution `value` is."""
        if isinstance(value, Static | Node | UserDistributionTemplate):
            return value
        if isinstance(value, _PLAIN_TYPES) or id(value) in _SINGLETONS:
            return _make_static(value)
        is_array = isinstance(value, np.ndarray) and value.dtype.kind in "biufc"
        if is_array or isinstance(value, float | np.floating | jax.Array):
            self.leaves.append(value)
            return Leaf(len(self.leaves) - 1)
        if isinstance(value, dict) or type(value) in (tuple, list):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            return Node(type(value), {key: self.flatten(item) for key, item in items})
        if isinstance(value, dist.Distribution):
            return self._flatten_distribution(value, observed)
        self._has_user_code |= not _is_numpyro(value)
        if isinstance(value, constraints.Constraint | Transform):
            attributes = _get_attributes(value)
            if isinstance(value, constraints.Constraint) and not _is_numpyro(value):
                attributes["_class_id"] = id(type(value))  # its bijection is not in the trace
            return Node(type(value), {k: self.flatten(v) for k, v in attributes.items()})
        return Static(value, type(value).__qualname__)  # only traced methods read it

    def _flatten_distribution(
        self, fn: dist.Distribution, observed: Any
    ) -> Node | UserDistributionTemplate:
        inner, attributes = Flattener(self.leaves, self._is_latent), _get_attributes(fn)
        if self._is_latent and fn.has_enumerate_support:
            for name in attributes.keys() & {"total_count", "low", "high"}:
                if _is_concrete(attributes[name]):
                    attributes[name] = _make_static(attributes[name])
        if any(isinstance(attributes.get(name), list) for name in fn.arg_constraints):
            raise TypeError(f"The parameters of {type(fn).__name__} must be arrays, not lists.")
        passed = observed if isinstance(fn, WRAPPERS) else None
        node = Node(type(fn), {k: inner.flatten(v, passed) for k, v in attributes.items()})
        if _is_numpyro(fn) and not inner._has_user_code:
            return node
        node.children["_support"] = inner.flatten(fn.support)
        methods = _trace_methods(fn, observed)
        return UserDistributionTemplate(
            node, {k: (m, self.flatten(arrays)) for k, (m, arrays) in methods.items()}
        )


def _trace_method(function: Callable, argument: Any = None) -> tuple[TracedMethod, tuple]:
    """The method and its arrays."""
    closed = jax.make_jaxpr(function)(*([] if argument is None else [argument]))
    extractor = GraphExtractor()
    graph = extractor.extract(closed)
    method = TracedMethod(graph, extractor.digest, argument, jax.enable_x64.value)
    return method, extractor.get_arrays()


def _trace_methods(fn: dist.Distribution, observed: Any) -> dict[str, tuple[TracedMethod, tuple]]:
    """The methods of `fn` that run. Only `log_prob` has to, and only on the `observed` values."""
    methods, shape = {}, fn.shape()
    dtype = jnp.result_type(int if is_discrete(fn) else float)
    if observed is not None:
        dtype = jnp.result_type(observed) if is_discrete(fn) else dtype
        value = jax.ShapeDtypeStruct(jnp.shape(observed), dtype)
        try:
            methods["site_log_prob"] = _trace_method(lambda x: fn.log_prob(x), value)
        except jax.errors.JAXTypeError:  # it applies NumPy or SciPy to the observations
            return {"log_prob": _trace_method(lambda: fn.log_prob(observed))}
    value = jax.ShapeDtypeStruct(shape, dtype)
    try:  # the shape comes from a call, because a class may understate its batch shape
        batch = jax.eval_shape(lambda x: fn.log_prob(x), value).shape
        value = jax.ShapeDtypeStruct(jnp.broadcast_shapes(batch + fn.event_shape, shape), dtype)
        methods["log_prob"] = _trace_method(lambda x: fn.log_prob(x), value)
    except Exception:  # user code may raise anything
        if not methods:
            raise
        return methods
    optional: dict[str, tuple[Callable, Any]] = {
        "sample": (lambda key: fn.sample(key), jax.eval_shape(jax.random.key, 0)),
        "cdf": (lambda x: fn.cdf(x), value),
        "icdf": (lambda x: fn.icdf(x), jax.ShapeDtypeStruct(value.shape, jnp.result_type(float))),
        "mean": (lambda: fn.mean, None),
        "variance": (lambda: fn.variance, None),
        "entropy": (lambda: fn.entropy(), None),
        "enumerate_support": (lambda: fn.enumerate_support(False), None),
    }
    for name, (function, argument) in optional.items():
        with contextlib.suppress(Exception):  # then the method is not available
            methods[name] = _trace_method(function, argument)
    return methods


class TracedMethodsMixin:
    """Overrides the methods of a user's distribution class by their traced forms."""

    _methods: dict[str, tuple[TracedMethod, tuple]]
    _support: Any
    batch_shape: tuple
    event_shape: tuple

    def _call(self, name: str, argument: Any = None) -> jax.Array:
        if name not in self._methods:
            raise NotImplementedError(f"{type(self).__name__} has no usable {name} method.")
        method, arrays = self._methods[name]
        if not method.is_x64:  # Geometry widens the arrays, but a graph has one precision
            arrays = tuple(a.astype("float32") if a.dtype == "float64" else a for a in arrays)
        inputs = [] if method.argument is None else [jnp.asarray(argument, method.argument.dtype)]
        with jax.enable_x64(method.is_x64):
            return replay_graph(method.graph, arrays, inputs)[0]

    def _broadcast_call(self, name: str, value: Any) -> jax.Array:
        """Call a method on a value of any shape, by mapping over the axes that its trace lacks."""
        traced = self._methods[name][0].argument if name in self._methods else None
        if traced is None:
            return self._call(name)
        shape = jnp.broadcast_shapes(jnp.shape(value), traced.shape)
        padded = (1,) * (len(shape) - traced.ndim) + traced.shape
        if math.prod(shape) == traced.size:
            result = self._call(name, jnp.broadcast_to(value, shape).reshape(traced.shape))
            return result.reshape((1,) * (len(shape) - traced.ndim) + result.shape)
        extra = [axis for axis, size in enumerate(padded) if size != shape[axis]]
        kept = [axis for axis in range(len(shape) - len(self.event_shape)) if axis not in extra]
        rows = jnp.moveaxis(jnp.broadcast_to(value, shape), extra, range(len(extra)))
        result = jax.vmap(functools.partial(self._call, name))(rows.reshape(-1, *traced.shape))
        result = result.reshape([shape[axis] for axis in extra + kept])
        return jnp.moveaxis(result, range(len(extra)), extra)

    @property
    def support(self) -> Any:
        return self._support

    @property
    def mean(self) -> jax.Array:
        return self._call("mean")

    @property
    def variance(self) -> jax.Array:
        return self._call("variance")

    def entropy(self) -> jax.Array:
        return self._call("entropy")

    def enumerate_support(self, expand: bool = True) -> jax.Array:
        values = self._call("enumerate_support")
        return jnp.broadcast_to(values, (len(values), *self.batch_shape)) if expand else values

    def log_prob(self, value: Any, intermediates: list | None = None) -> jax.Array:
        site = self._methods.get("site_log_prob")
        if site and site[0].argument is not None and site[0].argument.shape == jnp.shape(value):
            return self._call("site_log_prob", value)
        return self._broadcast_call("log_prob", value)

    def cdf(self, value: Any) -> jax.Array:
        return self._broadcast_call("cdf", value)

    def icdf(self, q: dist.Distribution) -> jax.Array:
        return self._broadcast_call("icdf", q)

    def sample(self, key: jax.Array, sample_shape: tuple = ()) -> jax.Array:
        keys = jax.random.split(key, math.prod(sample_shape))
        keys = jax.random.wrap_key_data(jax.random.key_data(keys))
        draws = jax.vmap(functools.partial(self._call, "sample"))(keys)
        return draws.reshape(sample_shape + draws.shape[1:])

    def sample_with_intermediates(self, key: jax.Array, sample_shape: tuple = ()) -> tuple:
        return self.sample(key, sample_shape), []

    def tree_flatten(self) -> tuple[tuple, Any]:
        """The pytree's leaves are the arrays of the traced methods and of the attributes."""
        return tuple(vars(self)["_leaves"]), vars(self)["_template"]

    @classmethod
    def tree_unflatten(cls, template: Any, leaves: tuple) -> Any:
        return build_object(template.value, dict(zip(template.positions, leaves, strict=True)))


class _TemplateAuxData:
    """The template of a distribution with traced methods, as static pytree data that compares by identity."""

    def __init__(self, value: UserDistributionTemplate, positions: tuple[int, ...]) -> None:
        self.value, self.positions = value, positions

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _TemplateAuxData) and self.value is other.value

    def __hash__(self) -> int:
        return id(self.value)


@functools.lru_cache(maxsize=256)
def _make_traced_class(kind: type) -> type:
    return type(kind.__name__, (TracedMethodsMixin, kind), {"__module__": kind.__module__})


def _find_leaf_indices(template: Any) -> list[int]:
    if isinstance(template, UserDistributionTemplate):
        parts = [template.node, *(arrays for _, arrays in template.methods.values())]
    else:
        parts = list(template.children.values()) if isinstance(template, Node) else []
    own = [template.position] if isinstance(template, Leaf) else []
    return own + [position for part in parts for position in _find_leaf_indices(part)]


def build_object(template: Any, leaves: Any) -> Any:
    """The inverse of `Flattener.flatten`. It runs no constructor."""
    if isinstance(template, Leaf):
        return leaves[template.position]
    if isinstance(template, Static):
        return template.value
    node = template.node if isinstance(template, UserDistributionTemplate) else template
    kind, children = node.kind, {k: build_object(v, leaves) for k, v in node.children.items()}
    if issubclass(kind, dict):
        return kind(children)
    if kind in (tuple, list):
        return kind(children.values())
    if isinstance(template, UserDistributionTemplate):
        kind, positions = _make_traced_class(kind), tuple(_find_leaf_indices(template))
        children |= {
            "_methods": {k: (m, build_object(a, leaves)) for k, (m, a) in template.methods.items()},
            "_leaves": [leaves[position] for position in positions],
            "_template": _TemplateAuxData(template, positions),
        }
    result = object.__new__(kind)
    vars(result).update(children)
    return result

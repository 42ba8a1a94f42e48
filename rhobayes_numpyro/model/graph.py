"""A jaxpr without its data: operations that can be replayed on other constants.

Only this file and `design_product` read JAX's intermediate representation.
"""

import hashlib
import re
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Primitive
from jax.typing import DTypeLike

from .design_product import is_design_product, multiply_design

# Marks the value of a latent site. Its operands are the arrays of the site's distribution.
latent_p = Primitive("rhobayes_latent")
latent_p.def_abstract_eval(lambda *operands, index, aval: aval)

# Stands for a `dot_general` that `multiply_design` replays. It is never bound.
_design_product_p = Primitive("rhobayes_design_product")

_PRODUCT_NAME = re.compile("mul|pow|square|prod|dot")
_digests: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()

# From the index of a latent site and its operands to its value.
Resolver = Callable[[int, list], Any]


class Scalar(NamedTuple):
    """An element of the vector that holds the floating-point scalars of a graph."""

    position: int
    dtype: DTypeLike


class Constant(NamedTuple):
    """An element of the tuple of arrays that a graph is replayed on."""

    position: int


class Equation(NamedTuple):
    """An input is the number of a variable, a `Scalar`, a `Constant` or a JAX literal."""

    primitive: Primitive
    params: dict[str, Any]
    inputs: tuple
    outputs: tuple[int, ...]
    bodies: tuple["Graph", ...]
    is_integer_product: bool


class Graph(NamedTuple):
    inputs: tuple[int, ...]
    equations: tuple[Equation, ...]
    outputs: tuple


def _find_subjaxprs(params: dict[str, Any]) -> Iterator[Any]:
    for value in params.values():
        for item in value if isinstance(value, tuple) else (value,):
            if isinstance(item, ClosedJaxpr | Jaxpr):
                yield item


def _find_constants(jaxpr: Any) -> Iterator[Any]:
    yield from getattr(jaxpr, "consts", ())
    for equation in jaxpr.eqns:
        for inner in _find_subjaxprs(equation.params):
            yield from _find_constants(inner)


def hash_array(array: Any) -> str:
    if jnp.issubdtype(jnp.result_type(array), jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    array = np.asarray(array)
    return f"{array.dtype}{array.shape}{hashlib.sha256(array.tobytes()).hexdigest()}"


def _hash_jaxpr(jaxpr: Any) -> str:
    """The digest of a jaxpr that stays opaque. It starts with "+" if the jaxpr holds constants."""
    if jaxpr not in _digests:
        constants = [hash_array(constant) for constant in _find_constants(jaxpr)]
        digest = hashlib.sha256(f"{jaxpr}{constants}".encode()).hexdigest()
        _digests[jaxpr] = "+" * bool(constants) + digest
    return _digests[jaxpr]


class GraphExtractor:
    """Converts jaxprs to graphs, and collects their constants and a digest of all else."""

    def __init__(self) -> None:
        self.scalars: list[Any] = []
        self.constants: list[Any] = []
        self._hash = hashlib.sha256()

    @property
    def digest(self) -> str:
        return self._hash.hexdigest()

    def _add_transpose(self, reference: Any) -> Constant | None:
        """A new constant for the transpose of `reference`; None unless that is a matrix of data."""
        if not isinstance(reference, Constant):
            return None
        if isinstance(matrix := self.constants[reference.position - 1], jax.core.Tracer):
            return None
        self.constants.append(matrix.T)
        return Constant(len(self.constants))

    def extract(self, closed: Any) -> Graph:
        jaxpr = closed.jaxpr
        variables: dict[Any, Any] = {}
        for variable, value in zip(jaxpr.constvars, closed.consts, strict=True):
            self.constants.append(value)
            variables[variable] = Constant(len(self.constants))  # position 0 holds the scalars

        def define(targets: Sequence) -> tuple[int, ...]:
            return tuple(variables.setdefault(target, len(variables)) for target in targets)

        def refer(atom: Any) -> Any:
            if not isinstance(atom, Literal):
                return variables[atom]
            aval: Any = atom.aval
            if aval.shape:
                self.constants.append(atom.val)
                return Constant(len(self.constants))
            if not jnp.issubdtype(aval.dtype, jnp.floating):
                return atom
            self.scalars.append(atom.val)
            return Scalar(len(self.scalars) - 1, aval.dtype)

        inputs, equations = define(jaxpr.invars), []
        for source in jaxpr.eqns:
            operands, name = tuple(map(refer, source.invars)), source.primitive.name
            params, inner = source.params, list(_find_subjaxprs(source.params))
            bodies: tuple[Graph, ...] = ()
            primitive = source.primitive
            if is_design_product(source) and (transpose := self._add_transpose(operands[0])):
                primitive, operands = _design_product_p, (*operands, transpose)
            if name in ("scan", "cond") or (name == "jit" and _hash_jaxpr(inner[0])[0] == "+"):
                bodies = tuple(map(self.extract, inner))
                params = _describe_scan(source) if name == "scan" else {}
            hashed_params = params
            if inner and not bodies:  # its other parameters may be closures, which differ each time
                hashed_params = {k: v for k, v in params.items() if isinstance(v, int | str)}
                hashed_params["bodies"] = [_hash_jaxpr(body) for body in inner]
            avals = [atom.aval for atom in source.invars]
            self._hash.update(f"{name}{hashed_params}{operands}{avals}".encode())
            outputs, is_product = define(source.outvars), _is_integer_product(source)
            equations.append(Equation(primitive, params, operands, outputs, bodies, is_product))
        results = tuple(map(refer, jaxpr.outvars))
        self._hash.update(f"{closed.in_avals}{results}{closed.out_avals}".encode())
        return Graph(inputs, tuple(equations), results)

    def get_arrays(self) -> tuple:
        """What `replay_graph` takes as `arrays`. NumPy constants still share the caller's memory."""
        scalars = np.array(self.scalars, jax.dtypes.canonicalize_dtype(float))
        return scalars, *self.constants


def _is_integer_product(source: Any) -> bool:
    name = source.params["name"] if source.primitive.name == "jit" else source.primitive.name
    is_product = bool(_PRODUCT_NAME.search(name)) and len(source.outvars) == 1
    return is_product and jnp.issubdtype(source.outvars[0].aval.dtype, jnp.signedinteger)


def _describe_scan(source: Any) -> dict[str, Any]:
    """A scan's operands are constants, the carry, and sequences with one more axis than a step."""
    body = source.params["jaxpr"]

    def count_unstacked(atoms: Sequence, avals: Sequence) -> int:
        return sum(atom.aval.ndim == aval.ndim for atom, aval in zip(atoms, avals, strict=True))

    return {name: source.params[name] for name in ("length", "reverse", "unroll")} | {
        "carry_end": count_unstacked(source.invars, body.in_avals),
        "carry_count": count_unstacked(source.outvars, body.out_avals),
    }


def _replay_scan(equation: Equation, operands: list, replay: Callable) -> list:
    params, (body,) = dict(equation.params), equation.bodies
    end, carry_count = params.pop("carry_end"), params.pop("carry_count")
    start = end - carry_count

    def advance(carry: list, row: list) -> tuple[list, list]:
        results = replay(body, [*operands[:start], *carry, *row])
        return results[:carry_count], results[carry_count:]

    carry, stacked = jax.lax.scan(advance, operands[start:end], operands[end:], **params)
    return [*carry, *stacked]


def replay_graph(
    graph: Graph, arrays: tuple, inputs: Sequence = (), resolve: Resolver | None = None
) -> list:
    """Evaluate `graph` on the constants `arrays`. This runs none of the code that it came from."""
    variables = dict(zip(graph.inputs, inputs, strict=True))

    def read(reference: Any) -> Any:
        if isinstance(reference, Constant):
            return arrays[reference.position]
        if isinstance(reference, Scalar):
            return arrays[0][reference.position].astype(reference.dtype)
        return reference.val if isinstance(reference, Literal) else variables[reference]

    def replay(body: Graph, operands: Sequence) -> list:
        return replay_graph(body, arrays, operands, resolve)

    for equation in graph.equations:
        primitive, params = equation.primitive, equation.params
        operands = [read(reference) for reference in equation.inputs]
        if primitive is latent_p and resolve is not None:
            value = jnp.asarray(resolve(params["index"], operands), params["aval"].dtype)
            results = [jnp.broadcast_to(value, params["aval"].shape)]
        elif primitive is _design_product_p:
            results = [multiply_design(*operands)]
        elif primitive.name == "scan":
            results = _replay_scan(equation, operands, replay)
        elif primitive.name == "cond":
            branches = [lambda *args, body=body: replay(body, args) for body in equation.bodies]
            results = jax.lax.switch(operands[0], branches, *operands[1:])
        elif equation.bodies:
            results = replay(equation.bodies[0], operands)
        else:
            result = primitive.bind(*operands, **primitive.get_bind_params(params))
            results = result if primitive.multiple_results else [result]
        variables.update(zip(equation.outputs, results, strict=True))
    return [read(reference) for reference in graph.outputs]


def compute_integer_products(graph: Graph, arrays: tuple) -> list:
    """The integer products and powers that depend on no latent, which are what can overflow."""
    dependent: set[int] = set()
    for equation in graph.equations:
        variables = {reference for reference in equation.inputs if type(reference) is int}
        if equation.primitive is latent_p or equation.bodies or variables & dependent:
            dependent.update(equation.outputs)
    products = {e.outputs[0] for e in graph.equations if e.is_integer_product} - dependent
    needed, equations = set(products), []
    for equation in reversed(graph.equations):
        if needed.intersection(equation.outputs):
            needed.update(reference for reference in equation.inputs if type(reference) is int)
            equations.append(equation)
    return replay_graph(Graph((), tuple(equations[::-1]), tuple(products)), arrays)

"""JSON encoding of Gymnasium spaces."""

import json
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

from workbench.core.plain_data import NotPlainDataError

MAX_SPACE_VALUES = 1 << 25
"""The limit for one observation or action. A 4K colour image fits."""
_BOUNDED_FLAGS = ("bounded_below", "bounded_above")


def space_to_json(space: Any) -> dict[str, Any]:
    """Serialise every attribute of `space` except its random generator."""
    return _serialise_structure(space, space_to_json) | _serialise_optional_attributes(space)


def describe_space(space: Any) -> str:
    """Return the text by which checkpoints compare spaces. Saved checkpoints contain it, so it must not change."""

    def serialise_structure_only(subspace: Any) -> dict[str, Any]:
        return _serialise_structure(subspace, serialise_structure_only)

    try:
        return json.dumps(serialise_structure_only(space))
    except NotPlainDataError:
        return type(space).__name__


def _serialise_structure(space: Any, serialise_subspace: Callable[[Any], dict[str, Any]]) -> dict[str, Any]:
    if isinstance(space, spaces.Dict):
        return {
            "type": "Dict",
            "parts": [[key, serialise_subspace(subspace)] for key, subspace in space.spaces.items()],
        }
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "parts": [serialise_subspace(subspace) for subspace in space.spaces]}
    if isinstance(space, spaces.Discrete):
        return {"type": "Discrete", "n": int(space.n), "start": int(space.start)}
    if isinstance(space, spaces.MultiBinary):
        return {"type": "MultiBinary", "shape": list(space.shape), "n": np.asarray(space.n).tolist()}
    if not isinstance(space, spaces.MultiDiscrete | spaces.Box):
        raise NotPlainDataError(f"a {type(space).__name__} space")
    array = {"shape": list(space.shape), "dtype": space.dtype.name}
    if isinstance(space, spaces.MultiDiscrete):
        return {"type": "MultiDiscrete", **array, "nvec": space.nvec.tolist(), "start": space.start.tolist()}
    return {"type": "Box", **array, "low": _compress_bound(space.low), "high": _compress_bound(space.high)}


def _serialise_optional_attributes(space: Any) -> dict[str, Any]:
    """Return the attributes that differ from Gymnasium's defaults."""
    if isinstance(space, spaces.Discrete) and space.dtype != np.int64:
        return {"dtype": np.dtype(space.dtype).name}
    if isinstance(space, spaces.Dict) and not getattr(space, "sort_keys", True):
        return {"sort_keys": False}
    if isinstance(space, spaces.Box) and space.dtype.kind == "i" and not space.is_bounded():
        # An integer Box stores an infinite bound as the limit of its dtype.
        return {name: _compress_bound(np.asarray(getattr(space, name))) for name in _BOUNDED_FLAGS}
    return {}


def space_from_json(data: dict[str, Any]) -> spaces.Space[Any]:
    if max(math.prod(data.get("shape", ())), math.prod(np.ravel(data.get("n", 1)).tolist())) > MAX_SPACE_VALUES:
        raise ValueError(f"a space has more than {MAX_SPACE_VALUES:,} values")
    options = {name: data[name] for name in ("dtype", "sort_keys") if name in data}
    match data["type"]:
        case "Dict":
            return spaces.Dict([(key, space_from_json(subspace)) for key, subspace in data["parts"]], **options)
        case "Tuple":
            return spaces.Tuple([space_from_json(subspace) for subspace in data["parts"]])
        case "Discrete":
            return spaces.Discrete(data["n"], start=data["start"], **options)
        case "MultiBinary":
            return spaces.MultiBinary(data["n"])
        case "MultiDiscrete":
            return spaces.MultiDiscrete(data["nvec"], data["dtype"], start=data["start"])
        case "Box":
            low, high = (np.full(data["shape"], data[name], data["dtype"]) for name in ("low", "high"))
            box = spaces.Box(low, high, dtype=data["dtype"])
            vars(box).update({name: np.full(box.shape, data[name], bool) for name in _BOUNDED_FLAGS if name in data})
            return box
    raise ValueError(f"unknown space type {data['type']!r}")


def _compress_bound(bound: np.ndarray) -> Any:
    """Return a scalar if all entries of `bound` are equal, as for an image, and otherwise a list."""
    return bound.flat[0].item() if bound.size and (bound == bound.flat[0]).all() else bound.tolist()

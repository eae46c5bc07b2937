"""Copies an env, or its wrappers' statistics, so that evaluation does not affect training."""

import copy
from typing import Any

from workbench.core.copying import copy_state
from workbench.envs import native
from workbench.envs.layers import iterate_wrappers, map_members


def copy_env(env: Any) -> Any:
    hint = "Pass a function that makes one, as in run.evaluate(env=make_env)."
    if hasattr(env.unwrapped, "processes"):
        raise ValueError(f"Evaluation needs its own env, and a wrapped AsyncVectorEnv cannot be copied. {hint}")
    try:
        return copy_state(env, native.create_replacements(env), will_reset=True)
    except Exception as error:
        raise ValueError(f"Evaluation needs its own env, and this one cannot be copied ({error}). {hint}") from error


def copy_normalization_statistics(trained: Any, target: Any, member_index: int) -> bool:
    """Give `target`'s normalising wrappers frozen copies of `trained`'s statistics. Returns whether it has any.

    Fresh statistics would scale observations differently from training. If `trained` is a vector env, a single or async
    `target` gets those of member `member_index`.
    """
    if not (_get_statistics(target) or any(map_members(target, _get_statistics))):
        return False
    outer, by_member = _get_statistics(trained), map_members(trained, _get_statistics) or [[]]
    inner = by_member[member_index % len(by_member)]
    unused = _set_statistics(target, outer + inner)
    map_members(target, _set_statistics, unused)
    for member, statistics in zip(getattr(target.unwrapped, "envs", ()), by_member, strict=False):
        _set_statistics(member, statistics)
    return True


def _list_normalizers(env: Any) -> list[tuple[Any, str]]:
    """Each normalising wrapper, from the outermost, with the name of its statistics."""
    return [
        (layer, name) for layer in iterate_wrappers(env) for name in ("obs_rms", "return_rms") if name in vars(layer)
    ]


def _get_statistics(env: Any) -> list[tuple[str, Any]]:
    return [(name, getattr(layer, name)) for layer, name in _list_normalizers(env)]


def _set_statistics(env: Any, statistics: list[tuple[str, Any]]) -> list[tuple[str, Any]]:
    """Assign each wrapper the first entry of `statistics` with its attribute name. Returns the unused entries."""
    unused = list(statistics)
    for layer, name in _list_normalizers(env):
        if entry := next((candidate for candidate in unused if candidate[0] == name), None):
            unused.remove(entry)
            setattr(layer, name, copy.deepcopy(entry[1]))
            layer.update_running_mean = False
    return unused

"""Converts a version-1 tree, which stored every attribute and class by its name, to version 2.

The tables describe releases 0.1.0 to 0.3.0, and must not follow later renames.
"""

from typing import Any, NamedTuple

Node = dict[str, Any]


class _Schema(NamedTuple):
    """The attributes of one class. Each is written `name`, or `name:key` if its key differs, with `?` if optional."""

    signature: str
    """Attributes that identify a user's subclass. Without any, a subclass is restored by attribute name."""
    state: str = ""
    settings: str = ""
    derived: str = ""
    """Constructor arguments determine these, so version 2 omits them."""


_AGENT = "observation_space action_space rng env_step updates tape learner_batch_size? _draws:held_draws?"
_OPTIMIZATION = "lr max_grad_norm compile? bf16?"
_SETTINGS = f"{_OPTIMIZATION} stack _normalize:normalize"
_CONTINUOUS = f"{_SETTINGS} critic_head_start? loss actor_loss tau"
_PLANNER = f"{_AGENT} rules notes:policy_info?"
_SEARCH = "discount:gamma simulations search_temperature rule loss"
_LEARNER = "agent buffer _batch_size:batch_size"
_BUFFER = "capacity stack n_envs rng spaces? players?"
_OFF_POLICY = _Schema(
    "_batch_size updates_per_collect n_step warmup_steps agent buffer",
    f"{_LEARNER} updates_per_collect gamma? n_step warmup_steps hindsight?",
)
_SCHEMAS = {  # a subclass comes before its base
    "wb.MuZero": _Schema(
        "_normalize tape rules search_temperature unroll bins",
        _PLANNER,
        f"{_SETTINGS} {_SEARCH} unroll bins value_prefix value_coef consistency_coef epsilon samples",
    ),
    "wb.AlphaZero": _Schema(
        "_normalize tape rules search_temperature", _PLANNER, f"{_OPTIMIZATION} {_SEARCH}", "stack _normalize"
    ),
    "wb.Policy": _Schema(
        "_normalize tape squash losses", f"{_AGENT} losses", f"{_SETTINGS} hidden squash memory_size sequence_length"
    ),
    "wb.Agent": _Schema("_normalize tape", _AGENT, _SETTINGS),
    "wb.DQN": _Schema("", _AGENT, f"{_SETTINGS} loss double epsilon target_every tau persistence?"),
    "wb.SAC": _Schema("", _AGENT, f"{_CONTINUOUS} tune_temperature target_entropy"),
    "wb.TD3": _Schema(
        "", _AGENT, f"{_CONTINUOUS} policy_delay action_noise epsilon action_penalty target_noise target_noise_clip"
    ),
    "wb.PPO": _Schema("", _AGENT, f"{_SETTINGS} loss clip value_coef entropy_coef memory_size? sequence_length?"),
    "wb.Collector": _Schema(
        "_journal _recall _taken",
        "agent buffer envs? steps_per_collect warmup_steps _seed:seed _journal:action_log _recall:policy_state "
        "_ready:is_ready _taken:step_count _returns:returns? _lengths:lengths?",
    ),
    "wb.OffPolicyLearner": _OFF_POLICY,
    "wb.HERLearner": _OFF_POLICY,
    "wb.SequenceLearner": _OFF_POLICY,
    "wb.OnPolicyLearner": _Schema(
        "_batch_size _first_id _last_turn",
        f"{_LEARNER} epochs gamma gae_lambda _first_id:first_id _last_turn:last_added _rng:rng",
    ),
    "wb.Trainer": _Schema("", "agent"),
    "wb.Reanalyser": _Schema(
        "_seen _owed _place", "agent buffer reanalyse _seen:last_added _owed:pending_steps _place:next_id"
    ),
    "wb.Evaluator": _Schema(
        "agent every episodes stop_at seed _last_step", "agent every episodes stop_at seed _last_step:last_step"
    ),
    "wb.BCModule": _Schema(
        "examples _batch_size samples_per_update",
        "examples:dataset policy demos strength steps _batch_size:batch_size num_epoch samples_per_update optimizer "
        "rng updates gradient_steps",
    ),
    "wb.Examples": _Schema("", "policy demos memory?"),
    "wb.PrioritizedReplayBuffer": _Schema(
        "n_envs max_priority _alpha _beta", f"{_BUFFER} _alpha:alpha _beta:beta epsilon max_priority"
    ),
    "wb.ReplayBuffer": _Schema("", _BUFFER),
    "wb.Hindsight": _Schema("", "compute_reward compute_terminated strategy k"),
    "wb.Recall": _Schema("", "frames memory_size memory"),
    "wb.FrameStack": _Schema("", "depth _frames:frames"),
    "wb._Tables": _Schema(
        "", "rules count opening_moves observation_space action_space players rng obs? began? info? moves?"
    ),
    "wb.Inputs": _Schema("", "frozen"),
    "wb.MLP": _Schema("", "activation", derived="sizes members"),
}
_OTHER = _Schema("", derived="size levels memory_size continuous action_size channels side")
_TYPE_NAMES = {
    "wb.Plain": "wb.MLPNetwork",
    "wb.Recall": "wb.PolicyState",
    "wb.Journal": "wb.ActionLog",
    "wb.Examples": "wb.CloningDataset",
    "wb._Tables": "wb.SelfPlayEnvs",
    "wb._Flat": "wb.VectorEncoder",
    "wb._OneHot": "wb.OneHotEncoder",
    "wb._Image": "wb.ImageEncoder",
}
_ADDED_SETTINGS = {"compile": False, "bf16": False, "persistence": 1}
"""The behaviour of the releases before each of these settings."""
_UNSCALED = {"scaler": {"declared_scale": True}}
_ADDED_ATTRIBUTES: dict[str, dict[str, Node]] = {
    "wb._Flat": _UNSCALED,
    "wb._Image": _UNSCALED,
    "wb.Planes": _UNSCALED,
    "wb.Normaliser": {  # 0 is "always centred"
        "centering": {"type": "a tensor of torch.float32 []", "tensor": 0.0, "trained": False}
    },
}


def migrate_tree(tree: Node, header: dict[str, Any]) -> Node:
    """Raises `ValueError` if one of the library's objects lacks an attribute, or has an unknown private one."""
    converter = _Converter()
    agent = converter.convert_node(tree["agent"], "agent", "agent")
    stages = [
        converter.convert_node(node, f"stages[{index}]", f"stages[{index}]")
        for index, node in enumerate(tree["stages"])
    ]
    variables = {}
    for old_path, nodes in tree.get("variables", {}).items():
        path = converter.paths.get(old_path, old_path)
        variables[path] = {
            name: converter.convert_node(node, f"{old_path}.{name}", f"{path}.{name}") for name, node in nodes.items()
        }
    spec = tree["recipe"]
    if spec is not None:
        fields = {"presets": header["versions"]["workbench"]} | dict(spec["dict"])
        env = fields["env"]
        if isinstance(env, str) and (env.startswith(("ALE/", "MinAtar/")) or "NoFrameskip-v" in env):
            fields["env"] = f"Gymnasium/{env}"  # these releases did not preprocess it
        spec = _encode_dict(fields)
    sections = {"spec": spec, "loop": tree["place"], "save_interval": tree["every"]}
    sections |= {name: tree[name] for name in ("context", "history", "left_out")}
    for reference in converter.references:
        reference["same"] = converter.paths.get(reference["same"], reference["same"])
    return {"agent": agent, "stages": stages, "variables": variables, **sections}


class _Converter:
    def __init__(self) -> None:
        self.paths: dict[str, str] = {}
        """The version-2 path of each version-1 path."""
        self.references: list[Node] = []

    def convert_node(self, old: Node, old_path: str, path: str) -> Node:
        node = {key: value for key, value in old.items() if key not in ("is", "members", "state")}
        self.references += [node] * ("same" in node)
        if "is" not in old:
            return node
        self.paths[old_path] = path
        label = old["is"]
        node["type"] = _TYPE_NAMES.get(label, label)
        if "state" in old:
            state = _convert_adam(old["state"]) if label == "wb.Adam" else old["state"]
            node["state"] = {"state_dict": {"data": state}}
            node["state"] |= {key: {} for key in ("agent", "buffer", "policy", "demos", "hindsight")}
        if "members" in old:
            node |= self._convert_members(old, old_path, path)
        return node

    def _convert_members(self, old: Node, old_path: str, path: str) -> Node:
        members, class_name = dict(old["members"]), old["is"].partition("(")[0]
        is_library = class_name.startswith("wb.")
        schema = _SCHEMAS.get(class_name, _OTHER) if is_library else _find_base_schema(old)
        groups: Node = {"version": 1} if is_library else {}
        for group, entries in (("state", schema.state), ("settings", schema.settings)):
            for entry in entries.split():
                name, _, key = entry.rstrip("?").partition(":")
                key = key or name
                if name not in members and not entry.endswith("?"):
                    raise ValueError(f"{old_path} ({class_name}) lacks the attribute {name}")
                default = {"data": _ADDED_SETTINGS[name]} if name in _ADDED_SETTINGS else {}
                child = self.convert_node(members.pop(name, default), f"{old_path}.{name}", f"{path}.{key}")
                groups.setdefault(group, {})[key] = child
        members = {name: member for name, member in members.items() if name not in schema.derived.split()}
        # A public attribute may be one that the user set on the instance.
        if is_library and (unknown := [name for name in members if name.startswith("_") and name != "__self__"]):
            raise ValueError(f"{old_path} ({class_name}) has the unknown attribute {unknown[0]}")
        attributes = {
            name: self.convert_node(member, f"{old_path}.{name}", f"{path}.{name}") for name, member in members.items()
        }
        return groups | {"attributes": _ADDED_ATTRIBUTES.get(class_name, {}) | attributes}


def _find_base_schema(node: Node) -> _Schema:
    """The schema of the library class that a user's class derives from, or an empty one."""
    schemas = (schema for schema in _SCHEMAS.values() if schema.signature)
    default = _SCHEMAS["wb.ReplayBuffer"] if "steps" in node else _Schema("")
    return next((schema for schema in schemas if node["members"].keys() >= set(schema.signature.split())), default)


def _convert_adam(encoded: Node) -> Node:
    state = dict(encoded["dict"])
    if not isinstance(state["count"], list):  # one count for all parameters
        state["count"] = [state["count"]] * len(state["means"])
    return _encode_dict({"betas": {"tuple": [0.9, 0.999]}, "weight_decay": 0.0} | state)


def _encode_dict(values: dict[str, Any]) -> Node:
    return {"dict": [list(pair) for pair in values.items()]}

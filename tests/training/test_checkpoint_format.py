"""The file stores explicit keys and stable type names, not the names of the library's attributes and classes."""

import ast
import copy
import inspect
import json
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import workbench as wb
from tests.released import scenarios
from tests.toys import assert_runs_equal, create_small_run, flatten_weights
from workbench.checkpoint import type_names
from workbench.checkpoint.migrations import v1
from workbench.core.array_files import ArrayFile, write_arrays
from workbench.nets import heads

pytestmark = pytest.mark.filterwarnings("error::UserWarning:tests", "ignore:The run was saved with")
VERSION_1 = Path(scenarios.__file__).with_name("version-1")


def train(run, steps=40):
    run.train(steps, progress=False)
    return run


def read_tree(directory):
    return json.loads(ArrayFile(directory / "run.checkpoint", "run", 2).read("tree").tobytes())


def write_edited_copy(source, destination, edit_tree):
    file, tree = ArrayFile(source / "run.checkpoint", "run", 2), read_tree(source)
    edit_tree(tree)
    arrays = {name: file.read(name) for name in file.names} | {"tree": np.frombuffer(json.dumps(tree).encode(), "u1")}
    write_arrays(destination / "run.checkpoint", "run", file.version, file.header, arrays)


def iterate_nodes(node):
    yield node
    for group in ("state", "attributes", "settings"):
        for child in node.get(group, {}).values():
            yield from iterate_nodes(child)


def test_renaming_a_library_attribute_or_class_does_not_affect_a_file(tmp_path, monkeypatch, request):
    train(create_small_run("dqn", eval_every=30, eval_episodes=1)).save(tmp_path / "before")
    expected = train(wb.load(tmp_path / "before"))
    alias = property(lambda self: self.renamed, lambda self, step: setattr(self, "renamed", step))
    monkeypatch.setattr(wb.Evaluator, "_last_step", alias, raising=False)
    monkeypatch.setitem(wb.Evaluator.state_keys, "last_step", "renamed")
    for renamed_class in (wb.Evaluator, wb.Collector, wb.DQN, wb.ReplayBuffer, heads.Dueling):
        request.addfinalizer(partial(setattr, renamed_class, "__name__", renamed_class.__name__))
        renamed_class.__name__ = "Renamed"
    loaded = wb.load(tmp_path / "before")
    assert loaded.stages[-1].renamed == 30
    loaded.save(tmp_path / "after")
    assert "renamed" not in json.dumps(read_tree(tmp_path / "after")).lower()
    assert_runs_equal(train(loaded), expected)


@pytest.mark.parametrize("name", ["dqn", "td3", "alphazero", "efficientzero", "hindsight", "cloning-ppo", "recurrent"])
def test_library_objects_store_only_weights_and_optimizers_by_name(tmp_path, name):
    wb.load(VERSION_1 / name).save(tmp_path)
    tree = read_tree(tmp_path)
    for node in (node for root in (tree["agent"], *tree["stages"]) for node in iterate_nodes(root)):
        if node.get("type", "").startswith("wb."):
            for key, child in node.get("attributes", {}).items():
                is_module = "training" in child.get("attributes", {})
                assert key == "training" or key.endswith("optimizer") or is_module or "tensor" in child, key


def test_every_library_layer_has_a_stable_type_name():
    layer_classes = [nn.Module]
    for layer_class in layer_classes:
        layer_classes += layer_class.__subclasses__()
    concrete = {
        cls for cls in layer_classes if cls.__module__.startswith("workbench.nets") and not cls.__subclasses__()
    }
    assert heads.Dueling in concrete
    assert concrete <= type_names._TYPE_NAMES.keys()


@pytest.mark.parametrize(
    ("edit_agent", "message"),
    [
        (lambda node: node["state"].pop("updates"), r"missing keys \['updates'\]"),
        (lambda node: node["state"].update(extra={"data": 1}), r"unexpected keys \['extra'\]"),
        (lambda node: node["settings"].update(extra={"data": 1}), r"had the settings \['extra'\]"),
        (lambda node: node["attributes"].pop("optimizer"), "agent.optimizer is wb.Adam here"),
        (lambda node: node["attributes"]["optimizer"]["state"]["state_dict"]["data"]["dict"].pop(), "missing keys"),
        (lambda node: node.update(version=2), "state version 2"),
    ],
)
def test_mismatched_keys_raise_before_any_mutation(tmp_path, edit_agent, message):
    train(create_small_run("dqn")).save(tmp_path)
    write_edited_copy(tmp_path, tmp_path, lambda tree: edit_agent(tree["agent"]))
    with pytest.raises(ValueError, match=message):
        (run := create_small_run("dqn")).restore(tmp_path)
    assert_runs_equal(train(run), train(create_small_run("dqn")))


@pytest.mark.parametrize(
    ("edit_members", "message"),
    [
        (lambda members: members.update(update_count=members.pop("updates")), "lacks the attribute updates"),
        (lambda members: members.update(_cache={"data": 1}), "unknown attribute _cache"),
    ],
)
def test_migration_rejects_unknown_library_attributes(tmp_path, edit_members, message):
    write_edited_copy(VERSION_1 / "dqn", tmp_path, lambda tree: edit_members(tree["agent"]["members"]))
    with pytest.raises(wb.FileFormatError, match=message):
        wb.load(tmp_path)


def test_migration_keeps_subclasses_and_their_attributes(tmp_path):
    def edit_tree(tree):
        for node in (tree["agent"], *tree["stages"], tree["stages"][0]["members"]["buffer"]):
            node["is"] = node["is"].replace("wb.", "My")
            node["members"]["_extra"] = {"data": 7}

    write_edited_copy(VERSION_1 / "dqn", tmp_path, edit_tree)
    run = scenarios.RUN_FACTORIES["dqn"]()
    for part in (parts := (run.agent, run.buffer, *run.stages)):
        part.__class__ = type(f"My{type(part).__name__}", (type(part),), {"__module__": __name__})
    run.restore(tmp_path)
    assert [part._extra for part in parts] == [7] * 5
    expected = train(wb.load(VERSION_1 / "dqn"))
    torch.testing.assert_close(
        flatten_weights(train(run)), flatten_weights(expected), rtol=0, atol=1e-5
    )  # a subclass runs eagerly
    assert run.buffer[:] == expected.buffer[:]


def test_migration_imports_nothing_of_the_library():
    imports = [node for node in ast.parse(inspect.getsource(v1)).body if isinstance(node, ast.Import | ast.ImportFrom)]
    assert [node.module for node in imports] == ["typing"]


class CountingAgent(wb.Agent):
    def build_networks(self):
        self.network = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 2))
        self.optimizer, self.explore_count = self.create_optimizer(self.network), 0

    def greedy(self, obs, mask=None):
        return self.run_inference(self.network, obs).argmax(1)

    def explore(self, obs, mask=None):
        self.explore_count += 1
        return self.greedy(obs) if self.explore_count % 3 else self.random_actions(len(obs))

    def train_step(self, batch):
        return self.apply_gradients((self.network(batch.obs) - self.noise(2)).square().mean())


def test_custom_agent_resumes_without_serialisation_code(tmp_path):
    algorithm = wb.Algorithm("counting", CountingAgent, wb.OffPolicyPipeline)
    run = train(create_small_run(algorithm), 42)
    run.save(tmp_path)
    assert_runs_equal(train(wb.load(tmp_path, algorithm=algorithm)), train(run))


@pytest.mark.parametrize("algorithm", ["dqn", "sac"])
def test_run_without_its_optimizer_evaluates_but_does_not_train(tmp_path, algorithm):
    run = train(create_small_run(algorithm, optimizer=torch.optim.AdamW))
    run.save(tmp_path)
    loaded = wb.load(tmp_path)
    assert torch.equal(flatten_weights(loaded), flatten_weights(run))
    with pytest.raises(ValueError, match=r"not trained or saved without agent.\w*optimizer \(AdamW\)"):
        train(loaded)
    loaded = train(wb.load(tmp_path, optimizer=torch.optim.AdamW))
    pd.testing.assert_frame_equal(loaded.history.updates, train(run).history.updates, check_exact=True)
    assert torch.equal(flatten_weights(loaded), flatten_weights(run))


def test_training_state_dict_resumes_an_agent():
    run, other = train(create_small_run("sac")), create_small_run("sac", seed=1, tau=0.5).agent
    state, batch = run.agent.training_state_dict(), run.buffer.sample(8)
    expected_loss, before = run.agent.update(batch)["loss"], copy.deepcopy(other.state_dict())
    with pytest.raises(ValueError, match=r"missing keys \['actor_optimizer', 'critic_optimizer'\]"):
        other.load_training_state_dict(state | {"optimizers": {}})
    torch.testing.assert_close(other.state_dict(), before, rtol=0, atol=0)
    other.load_training_state_dict(state)
    assert (other.update(batch)["loss"], other.updates) == (expected_loss, run.agent.updates)
    torch.testing.assert_close(other.state_dict(), run.agent.state_dict(), rtol=0, atol=0)


def test_state_dicts_of_stages_and_buffers_round_trip():
    run, other = (
        train(create_small_run("dqn", prioritized=True)),
        create_small_run("dqn", prioritized=True, batch_size=4, seed=1),
    )
    with pytest.raises(ValueError, match=r"unexpected keys \['extra'\]"):
        other.stages[1].load_state_dict(run.stages[1].state_dict() | {"extra": 1})
    assert other.stages[1].batch_size == 4
    for source, destination in zip((run.buffer, *run.stages), (other.buffer, *other.stages), strict=True):
        destination.load_state_dict(source.state_dict())
    assert (other.stages[1].batch_size, other.stages[1].agent) == (16, other.agent)
    assert other.stages[0].state_dict()["action_log"]["steps"] == 40
    assert other.buffer.sample(8) == run.buffer.sample(8)


def test_any_stage_may_define_on_restore_and_close(tmp_path):
    calls = []

    class Observer:
        def __call__(self, ctx):
            pass

        def on_restore(self, ctx, replay):
            calls.append((ctx.env_step, replay))

        def close(self):
            calls.append("close")

    train(run := create_small_run("dqn", stages=[lambda run: Observer()]), 10).save(tmp_path)
    train(run, 10).restore(tmp_path, replay=False)
    run.close()
    assert calls == [(10, False), "close"]

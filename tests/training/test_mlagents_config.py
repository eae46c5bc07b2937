import time
from pathlib import Path

import pytest

import workbench as wb
from workbench.core.schedules import evaluate_schedule

FLAT = Path(__file__).with_name("trainer.yaml").read_text()
NESTED = """
default_settings:
  hyperparameters: {learning_rate: 1e-3, learning_rate_schedule: linear}
  network_settings: {memory: {memory_size: 16, sequence_length: 8}}
behaviors:
  Ball:
    trainer_type: ppo
    hyperparameters: {batch_size: 64, buffer_size: 12_000}
    network_settings: {hidden_units: 32, num_layers: 3, vis_encode_type: simple}
    reward_signals: {extrinsic: {gamma: 0.9, strength: 2}, gail: {strength: 0.1}}
    max_steps: 1000
  Walker:
    trainer_type: sac
    hyperparameters: {buffer_size: 5e4, buffer_init_steps: 10, steps_per_update: 20.0, init_entcoef: 0.5}
    network_settings: {memory: null}
env_settings: {num_envs: 4}
"""
SHARED_DEFAULTS = {"normalize": False, "gamma": 0.99, "n_envs": 1, "hidden": (128, 128)}
PPO_DEFAULTS = SHARED_DEFAULTS | {
    "lr": wb.Linear(3e-4, 0, 500_000),
    "entropy_coef": wb.Linear(5e-3, 1e-5, 500_000),
    "clip": wb.Linear(0.2, 0.1, 500_000),
    "batch_size": 1024,
    "steps_per_collect": 10_240,
    "gae_lambda": 0.95,
    "epochs": 3,
    "time_horizon": 64,
}
pytestmark = pytest.mark.filterwarnings("ignore:These keys", r"ignore:\s*In YAML 1.1")


@pytest.fixture
def load(tmp_path):
    def load(text, behavior=None):
        (tmp_path / "mine.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return wb.load_trainer_config(tmp_path / "mine.yaml", behavior)

    return load


def test_flat_file_builds_a_run(load, tmp_path, monkeypatch):
    with pytest.warns(UserWarning, match="no effect here: sequence_length, summary_freq, memory_size$"):
        config = load(FLAT)
    assert (config.algorithm, config.max_steps, config.ignored["summary_freq"]) == ("ppo", 50_000, 1000)
    assert config.settings == {
        **{"batch_size": 32, "n_envs": 1, "steps_per_collect": 512, "lr": wb.Linear(3e-4, 0, 50_000)},
        **{"entropy_coef": wb.Linear(0.005, 1e-5, 50_000), "clip": wb.Linear(0.2, 0.1, 50_000)},
        **{"hidden": (128, 128), "gae_lambda": 0.95, "normalize": True, "epochs": 5, "gamma": 0.99},
        **{"demos": "./demos/pendulum.demo", "bc_strength": 0.5, "bc_steps": 10_000_000, "time_horizon": 64},
    }
    monkeypatch.chdir(tmp_path)
    wb.record("Pendulum-v1", wb.scripted_expert("Pendulum-v1"), 1).save("demos/pendulum.demo")
    module = wb.experiment(config.algorithm, "Pendulum-v1", **config.settings).stages[2]
    assert (module.num_epoch, module.batch_size, module.current_lr) == (3, 32, 1.5e-4)
    assert load(FLAT.replace("use_recurrent: false", "use_recurrent: yes")).settings["memory_size"] == 8


def test_behaviors_with_defaults(load):
    ball, walker = load(NESTED, "Ball"), load(NESTED, "Walker")
    assert ball.settings == {
        **{"batch_size": 64, "lr": wb.Linear(1e-3, 0, 1000), "gamma": 0.9, "n_envs": 4, "steps_per_collect": 3000},
        **{"hidden": (32, 32, 32), "memory_size": 16, "sequence_length": 8, "extrinsic_strength": 2},
        **{"entropy_coef": wb.Linear(0.005, 1e-5, 1000), "clip": wb.Linear(0.2, 0.1, 1000)},
        **{"normalize": False, "gae_lambda": 0.95, "epochs": 3, "time_horizon": 64},
    }
    assert ball.ignored == {
        "network_settings.vis_encode_type": "simple",
        "reward_signals.gail.strength": 0.1,
    }
    settings = wb.experiment(walker.algorithm, "Pendulum-v1", **walker.settings).settings
    assert (settings.capacity, settings.temperature, settings.steps_per_collect) == (50_000, 0.5, 5)
    assert not walker.ignored
    assert "memory_size" not in load(NESTED.replace("simple}", "simple, memory: null}"), "Ball").settings


def test_legacy_file_with_a_section_per_brain(load):
    config = load("default:\n  trainer: ppo\n  beta: 0.1\n  lambd: 0.9\nBall:\n  beta: 0.2\n")
    assert config.settings == PPO_DEFAULTS | {"entropy_coef": wb.Linear(0.2, 1e-5, 500_000), "gae_lambda": 0.9}


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + FLAT.replace("\n", "\r\n\r\n"),
        FLAT.encode("utf-16"),
        FLAT.replace("ppo", "PPO").replace("true", "Yes").replace("batch_size", "Batch_Size"),
        FLAT.replace("5.0e4", "50_000").replace("3e-4", "'3.0E-04'").replace("0.5", ".5").replace("1.0", "'1'"),
        "%YAML 1.1\n---\n" + FLAT,
        FLAT.replace(" ", "\xa0"),
        FLAT.replace("\n", "  # a note\r"),
        FLAT.replace("5.0e4", "'5.0e4'").replace("num_epoch", "num-epoch").replace("1.0", "1.000"),
    ],
    ids=range(8),
)
def test_alternative_key_names_are_equivalent(load, text):
    assert load(text) == load(FLAT)


BOMB = "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [{f'*a{n}, ' * 9}]}}\n" for n in range(12))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (NESTED, r"\['Ball', 'Walker'\]; choose one"),
        (FLAT.replace("0.95", "0,95"), "lambd='0,95'"),
        (FLAT.replace("5.0e4", "1.5"), "max_steps=1.5"),
        (FLAT.replace("batch_size: 32", "batch_size: true"), "batch_size cannot be True"),
        (FLAT.replace("trainer: ppo", "trainer: poca"), "'ppo' or 'sac'"),
        (FLAT + "beta: 1\n", "duplicate key"),
        (FLAT + "hyperparameters: {beta: 1}\n", "set the same thing"),
        (FLAT.replace("  demo_path", "\tdemo_path"), "line 19"),
        ("beta: !!python/object/apply:os.getcwd []", "constructor"),
        ("name: conda-environment", "none of the keys"),
        ("", "empty"),
        ("- ppo", "not a mapping"),
        (FLAT.replace("5.0e4", "50.000"), "max_steps=50.000 is ambiguous"),
        ("behaviours: {Ball: {trainer_type: ppo}}", "behaviours.Ball"),
        (f"# é\n{FLAT}".encode("cp1252"), "not UTF-8"),
        (BOMB, "values"),
        ("a: &a [*a]", "levels"),
        ("[" * 100_000, "levels"),
        ("#" * 300_000, "bytes"),
    ],
    ids=range(19),
)
def test_invalid_files_raise_early_with_the_cause(load, text, message):
    start_time = time.process_time()
    with pytest.raises(wb.FileFormatError, match=rf"(?s)mine\.yaml.*{message}"):
        load(text)
    assert time.process_time() - start_time < 3


def test_rollout_is_divided_among_n_envs(tmp_path):
    (tmp_path / "a.yaml").write_text("trainer: ppo\nbuffer_size: 256")
    settings = wb.load_trainer_config(tmp_path / "a.yaml", n_envs=4).settings
    assert settings == PPO_DEFAULTS | {"n_envs": 4, "steps_per_collect": 64}


def test_empty_memory_section_has_the_default_sizes(load):
    config = load("trainer: ppo\nnetwork_settings: {memory: {}}")
    assert (config.settings, config.ignored) == (PPO_DEFAULTS | {"memory_size": 128, "sequence_length": 64}, {})


def test_settings_are_plain_numbers(load):
    assert {type(value) for value in load(FLAT).settings.values()} == {int, float, bool, str, tuple, wb.Linear}


def test_reward_signal_memory_does_not_make_the_policy_recurrent(load):
    curious = "trainer: ppo\nreward_signals: {curiosity: {network_settings: {memory: {memory_size: 16}}}}"
    assert "memory_size" not in load(curious).settings


def test_omitted_keys_have_mlagents_defaults(load):
    assert load("trainer_type: ppo").settings == PPO_DEFAULTS
    assert load("trainer_type: sac").settings == SHARED_DEFAULTS | {
        **{"lr": 3e-4, "batch_size": 128, "capacity": 50_000, "warmup_steps": 0, "tau": 0.005, "temperature": 1},
        **{"steps_per_collect": 1, "updates_per_collect": 1},
    }


@pytest.mark.parametrize(
    ("schedules", "expected"),
    [
        ("", [0.005, 0.050005, 0.2]),
        ("learning_rate_schedule: constant", [0.01, 0.1, 0.3]),
        ("learning_rate_schedule: constant, beta_schedule: linear", [0.01, 0.050005, 0.3]),
        ("epsilon_schedule: constant", [0.005, 0.050005, 0.3]),
    ],
)
def test_beta_and_epsilon_default_to_the_learning_rate_schedule(load, schedules, expected):
    config = load(f"max_steps: 100\nhyperparameters: {{learning_rate: 0.01, beta: 0.1, epsilon: 0.3, {schedules}}}")
    settings = wb.experiment("ppo", "CartPole-v1", **config.settings).settings
    assert [
        evaluate_schedule(item, 50) for item in (settings.lr, settings.entropy_coef, settings.clip)
    ] == pytest.approx(expected)
    assert not config.ignored


def test_unlisted_behavior_takes_default_settings(load):
    settings = load(NESTED, "Runner").settings
    assert (settings["lr"].start, settings["memory_size"], settings["hidden"]) == (1e-3, 16, (128, 128))
    assert load("default: {trainer: ppo, lambd: 0.9}\nBall: {lambd: 0.5}", "Runner").settings["gae_lambda"] == 0.9
    for text, behavior in [(NESTED, "ball"), ("behaviors: {Ball: {trainer_type: ppo}}", "Runner")]:
        with pytest.raises(wb.FileFormatError, match=r"behaviors \['Ball'"):
            load(text, behavior)


@pytest.mark.parametrize(("steps_per_update", "n_envs"), [(1.5, 1), (20, 3), (0.25, 2), (1, 4), (2, 3)])
def test_sac_keeps_the_ratio_of_steps_to_updates(load, steps_per_update, n_envs):
    text = f"trainer: sac\nsteps_per_update: {steps_per_update}\nenv_settings: {{num_envs: {n_envs}}}"
    settings = load(text).settings
    assert n_envs * settings["steps_per_collect"] / settings["updates_per_collect"] == steps_per_update


def test_reward_signals_are_mapped(load, tmp_path, monkeypatch):
    text = """
    trainer_type: ppo
    reward_signals:
      extrinsic: {gamma: 0.9}
      rnd: {}
      curiosity: {strength: 0.02, gamma: 0.8, encoding_size: 16}
      gail:
        {strength: 0.01, gamma: 0.9, demo_path: a.demo, use_actions: true, use_vail: false, learning_rate: 0.1,
         network_settings: {normalize: true, hidden_units: 8, num_layers: 3}}
    """
    config = load(text)
    assert config.settings == PPO_DEFAULTS | {
        "gamma": 0.9,
        "reward_signals": [
            wb.Curiosity(strength=0.02, hidden=(16, 16), lr=3e-4, normalize=False),
            wb.RND(hidden=(128, 128), lr=1e-4, normalize=False),
            wb.GAIL("a.demo", strength=0.01, hidden=(8, 8, 8), lr=0.1),
        ],
    }
    assert config.ignored == {"reward_signals.curiosity.gamma": 0.8}
    assert "reward_signals.gail.use_vail" in load(text.replace("vail: false", "vail: true")).ignored
    monkeypatch.chdir(tmp_path)
    wb.record("Pendulum-v1", wb.scripted_expert("Pendulum-v1"), 1).save("a.demo")
    run = wb.experiment("ppo", "Pendulum-v1", **config.settings | {"steps_per_collect": 32})
    run.train(64, progress=False)
    assert {"curiosity_reward", "rnd_reward", "gail_reward"} < set(run.history.logs)


def test_signals_without_an_extrinsic_section_replace_the_reward(load):
    config = load(
        "trainer_type: sac\nhyperparameters: {steps_per_update: 10, reward_signal_steps_per_update: 20}\n"
        "reward_signals: {gail: {gamma: 0.9, demo_path: a.demo}}"
    )
    (gail,) = config.settings["reward_signals"]
    assert (config.settings["extrinsic_strength"], config.settings["gamma"], config.ignored) == (0, 0.9, {})
    assert (gail.update_every, gail.use_actions, gail.strength) == (2, False, 1)


def test_time_horizon_cuts_the_sums_of_advantages(load):
    config = load("trainer_type: ppo\ntime_horizon: 2\nbuffer_size: 5\nbatch_size: 5\nhidden_units: 4")
    run, successors = wb.experiment("ppo", "Pendulum-v1", **config.settings), []
    prepare = run.agent.prepare
    run.agent.prepare = lambda *arguments: successors.append(arguments[1].tolist()) or prepare(*arguments)
    run.train(5, progress=False)
    assert successors == [[1, -1, 3, -1, -1]]

"""An agent, the stages that train it, and their history."""

from __future__ import annotations

import asyncio
import dataclasses
import os
import uuid
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from workbench.agents import Agent
from workbench.agents.recall import PolicyState
from workbench.agents.torch_optimizers import is_setting_applied
from workbench.checkpoint.directory import Lineage, Writer, check_directory
from workbench.checkpoint.file import Checkpoint, warn_caller, write_checkpoint
from workbench.checkpoint.settings import load_setting
from workbench.core import display
from workbench.core.checks import Count, Natural, suggest_name, validate_arguments, validate_value
from workbench.core.introspection import get_module_name
from workbench.core.spaces import stack_members
from workbench.envs.source import EnvSource
from workbench.execution.report import describe_choices
from workbench.training.context import Context, Stage
from workbench.training.evaluation.episodes import Episode, record_episode
from workbench.training.evaluation.plans import Plans, record_plans
from workbench.training.evaluation.results import MAX_EPISODE_STEPS, EpisodeEvaluator, Evaluation, create_exploring_copy
from workbench.training.history.history import Change, History
from workbench.training.rng import TorchStateScope
from workbench.training.session import Session
from workbench.training.stages.checkpointer import Checkpointer
from workbench.training.stages.off_policy import OffPolicyLearner
from workbench.training.step_dependencies import list_step_dependencies

if TYPE_CHECKING:
    import pandas as pd

_MAX_IDLE_ITERATIONS = 10_000
_FINISHED = object()
_CONTEXT_COUNTERS = ("env_step", "env_episode", "train_iter", "iteration")
_CONTEXT_DATA = ("train_data", "train_output", "evaluation")


class Run(display.Viewable):
    """Calls each stage in turn with the `Context`, in a loop.

    It can stop between any two env steps or updates and resume there, so `train(a); train(b)` equals
    `train(a + b)`.

    Args:
        seed: for torch's global generator while the run trains. The agent, buffer and collector have their own.
        threads: the most threads while the run trains. By default torch gets one for a small network.
    """

    @validate_arguments
    def __init__(
        self,
        agent: Any,
        stages: Sequence[Callable[[Context], Any]],
        *,
        seed: Natural = 0,
        threads: Count | None = None,
        settings: Any = None,
    ) -> None:
        self._agent, self.stages, self.ctx = agent, list(stages), Context(run=self)
        self.settings = settings
        """What `experiment` was given and the presets filled in, kept up to date by `set`."""
        self.recipe: Any = None
        """The rest of what `experiment` was given."""
        self.identity = uuid.uuid4().hex
        """Distinguishes this run's checkpoints from those of others. It is saved with them."""
        self.lineage = Lineage()
        self.missing_code: str | None = None
        """What `load` could not rebuild, and the remedy. Such a run acts, but neither trains nor saves."""
        self.session: Session | None = None
        """The latest call of `train` or `start`."""
        self.observers: list[Callable[[Session], None]] = []
        """Called between slices of every session."""
        self._torch_state = TorchStateScope(agent, seed, threads)
        self._previous_stages = list(stages)
        self._stage_index = 0
        self._stage_iterator: Iterator[bool] | None = None
        self._before_env_step = self._is_in_stage = False
        self._restored_count = (0, 0)
        self._idle_iterations = self._step_at_iteration = 0
        self._evaluator: EpisodeEvaluator | None = None
        self._policy_state = PolicyState.of(agent)

    @property
    def agent(self) -> Any:
        """Read-only, because the stages hold it too."""
        return self._agent

    @property
    def steps(self) -> int:
        return self.ctx.env_step

    @property
    def history(self) -> History:
        return self.ctx.history

    @property
    def buffer(self) -> Any:
        return next((stage.buffer for stage in self.stages if hasattr(stage, "buffer")), None)

    @property
    def source(self) -> EnvSource | None:
        """Where the envs for collecting and evaluating come from."""
        sources = (getattr(stage, "source", None) for stage in self.stages)
        return next((source for source in sources if isinstance(source, EnvSource)), None)

    @property
    def name(self) -> str:
        return type(self.agent).__name__ + ("" if self.source is None else f" on {self.source.name}")

    @property
    def is_at_env_step(self) -> bool:
        """Whether no update is pending for the env steps so far."""
        return self._before_env_step if self._stage_iterator else self._stage_index == 0

    @property
    def counted_steps(self) -> int:
        """Where the next `train` counts from: `steps`, or the last target if several envs have passed it."""
        session, (steps, target) = self.session, self._restored_count
        if session is not None:
            steps, target = (session.last_step or 0, session.target) if session.state == "finished" else (0, 0)
        return target if steps == self.steps else self.steps

    # Training

    @validate_arguments
    def train(self, steps: Natural, progress: bool = True) -> None:
        """Train for this many more env steps, with live curves in a notebook and a bar in a terminal."""
        self._open_session(steps, progress, live=False).block()

    @validate_arguments
    def start(self, steps: Natural, progress: bool = True) -> Session:
        """Like `train`, but in the background, with working controls. Returns a `Session` to await."""
        try:
            loop = asyncio.get_running_loop()
        except RuntimeError:
            raise RuntimeError("start needs an event loop, such as a notebook's. In a script, use train.") from None
        session = self._open_session(steps, progress, live=True)
        session.launch_task(loop)
        return session

    @validate_arguments
    def iterate(self, iterations: Natural = 1) -> None:
        """Run this many iterations, for stages that take no env steps.

        Raises `ValueError` if no stage takes env steps, but a warm-up, a schedule or a periodic stage counts them.
        """
        ctx = self.ctx
        last, first_step = ctx.iteration + iterations, ctx.env_step
        if iterations and self.source is None:
            if not all(get_module_name(type(stage)).startswith("workbench.") for stage in self.stages):
                # A user's stage may fill the buffer or advance ctx.env_step, which only an iteration shows.
                if self.advance(None, lambda: ctx.iteration <= last - iterations):
                    return
            elif any(isinstance(stage, OffPolicyLearner) and not stage._can_sample() for stage in self.stages):
                raise ValueError("The learner's buffer holds less than one batch, and no stage adds to it")
            if ctx.env_step == first_step and (
                dependencies := list_step_dependencies(self.agent, self.stages, first_step)
            ):
                raise ValueError(
                    f"No stage of this run takes env steps, but these count them. {'. '.join(dependencies)}."
                )
        if ctx.iteration < last:
            self.advance(None, lambda: ctx.iteration < last)

    def advance(self, target: int | None, should_continue: Callable[[], bool]) -> bool:
        """Advance while `should_continue()`. Returns True on reaching env step `target`, or if a stage asks to stop."""
        ctx = self.ctx
        with self._enter_stage_scope():
            while True:
                if self.is_at_env_step and target is not None and ctx.env_step >= target:
                    return True
                self._advance_stage()
                if self._stage_index >= len(self.stages) and self._end_iteration(expect_steps=target is not None):
                    return True
                if not should_continue():
                    return False

    def finish_pending_updates(self) -> None:
        """Finish the updates that a pause or a stop left pending, so that an env step comes next."""
        with self._enter_stage_scope():
            while not self.is_at_env_step and self._stage_index < len(self.stages):
                self._advance_stage()

    # Checkpoints

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write a checkpoint, from which training resumes exactly. It replaces an earlier one atomically.

        Raises `FileExistsError` if `folder` holds another run or a later state of this one, unless `overwrite`.
        """
        directory = Path(folder).expanduser().resolve()
        self.check_directory(directory, overwrite)
        loop_state, stages = self._get_loop_state(), _exclude_checkpointers(self.stages)
        fields = _CONTEXT_COUNTERS + _CONTEXT_DATA * (0 < loop_state["stage"] < len(stages))
        intervals = (
            stage.every for stage in self.stages if isinstance(stage, Checkpointer) and stage.folder == directory
        )
        sections = {
            "loop": loop_state,
            "history": self.history.data(),
            "spec": None if self.recipe is None else self.recipe.data(self.settings),
            "save_interval": next(intervals, None),
        }
        context = {name: getattr(self.ctx, name) for name in fields}
        write_checkpoint(directory, self._describe_writer(), overwrite, self.agent, stages, context, sections)

    def check_directory(self, directory: Path, overwrite: bool) -> None:
        """Raise if `save` would refuse `directory`."""
        check_directory(directory, self._describe_writer(), overwrite)

    def restore(self, folder: str | os.PathLike[str], *, replay: bool = True) -> None:
        """Load the state of a checkpoint. The run has to be built like the saved one, or nothing changes.

        With `replay=False` the envs are not replayed to their saved state, and the open episodes are truncated.
        """
        if self._is_in_stage:
            raise RuntimeError("A run cannot be restored from inside one of its stages")
        self.restore_checkpoint(Checkpoint(folder), replay, "Build the run as the saved one was built.")

    def restore_checkpoint(
        self, checkpoint: Checkpoint, replay: bool, advice: str, optional: Collection[str] | None = None
    ) -> None:
        """`restore`, with `advice` at the end of the error for a run that differs from the saved one.

        With `optional`, the run may lack stages and the attributes of those names. It can then act, but not train.
        """
        with checkpoint.wrap_format_errors():
            history, loop_state = (
                History.from_data(checkpoint.read_section("history")),
                checkpoint.read_section("loop"),
            )
            ctx = Context(**checkpoint.read_context(getattr(self.agent, "device", "cpu")), history=history, run=self)
            identity, lineage = checkpoint.header["identity"], Lineage(checkpoint.header)
        settings = {} if self.recipe is None else self.recipe.data(self.settings)["settings"]
        stages = _exclude_checkpointers(self.stages)
        missing, messages = checkpoint.restore_objects(self.agent, stages, optional, advice, settings)
        self.ctx, self.identity, self.lineage = ctx, identity, lineage
        self.missing_code = f"{', '.join(missing)}. {advice}" if missing else None
        self._set_loop_state(loop_state | {"stage": 0} if missing else loop_state)
        if self.recipe is not None and checkpoint.recipe is not None:
            self._restore_settings(checkpoint.recipe)
        for stage in self.stages:
            if callable(on_restore := getattr(stage, "on_restore", None)):
                on_restore(ctx, replay)
        for message in messages:
            warn_caller(message)

    def _restore_settings(self, spec: dict[str, Any]) -> None:
        """A setting that `spec` lacks gets its default, whatever a preset says."""
        self.recipe = dataclasses.replace(self.recipe, presets=spec["presets"])
        fields = type(self.settings).model_fields
        names = fields.keys() - {*spec["settings"], *spec["needs"], "optimizer"}
        defaults = {
            name: fields[name].get_default(call_default_factory=True) for name in names if not name.startswith("bc_")
        }
        for name in defaults.keys() & vars(self.agent).keys():
            setattr(self.agent, name, defaults[name])
        saved = {name: value for name, value in spec["settings"].items() if name != "device"}
        saved |= {name: load_setting(type(self.settings), name, saved[name]) for name in spec.get("dumped", ())}
        self.settings = self.settings.model_copy(update=defaults | saved)

    def _describe_writer(self) -> Writer:
        return Writer(self.identity, self.name, self.steps, self.lineage)

    def _get_loop_state(self) -> dict[str, Any]:
        """The number of finished stages, the step counters and the RNG state. A stage that is saving is finished."""
        if not self._is_in_stage:
            with self._enter_stage_scope():
                # A generator cannot be saved, so it is run to its end.
                while self._stage_iterator is not None and not self.stages[self._stage_index].can_save_while_paused:  # type: ignore[attr-defined]
                    self._advance_stage()
        return {
            "stage": len(_exclude_checkpointers(self.stages[: self._stage_index + self._is_in_stage])),
            "step_at_iteration": self._step_at_iteration,
            "count": (self.steps, self.counted_steps),
            "torch": self._torch_state.state_dict(),
        }

    def _set_loop_state(self, state: dict[str, Any]) -> None:
        if self.session is not None:
            self.session.end("stopped")
        self.session, self._stage_iterator, self._previous_stages = None, None, list(self.stages)
        ends = [0, *(index + 1 for index, stage in enumerate(self.stages) if not isinstance(stage, Checkpointer))]
        self._stage_index, self._step_at_iteration = ends[state["stage"]], state["step_at_iteration"]
        self._restored_count = state["count"]
        self._torch_state.load_state_dict(state["torch"])

    # Settings

    def knobs(self) -> dict[str, Any]:
        """The settings that `set` can change, with their present values."""
        return {name: getattr(self._find_setting_owners(name)[0], name) for name in self.get_tunable_types()}

    def get_tunable_types(self) -> dict[str, Any]:
        """The annotated type of each setting that `set` can change."""
        names = dict.fromkeys(name for part in (self.agent, *self.stages) for name in getattr(part, "tunable", ()))
        return {name: owners[0].tunable[name] for name in names if (owners := self._find_setting_owners(name))}

    def check(self, **settings: Any) -> dict[str, Any]:
        """The values that `set` would use. Raises if it would refuse any."""
        for name in settings:
            if name not in (known := self.knobs()):
                raise ValueError(
                    f"{name!r} cannot change during this run.{suggest_name(name, known)} These can: {list(known)}"
                )
        types = self.get_tunable_types()
        return {name: validate_value(name, value, types[name]) for name, value in settings.items()}

    def set(self, **settings: Any) -> None:
        """Change settings from the next step on, and record each change in the history."""
        for name, value in self.check(**settings).items():
            owners = self._find_setting_owners(name)
            if (old := getattr(owners[0], name)) != value:
                self.history.changed.append(Change(self.steps, name, old, value))
            for owner in owners:
                setattr(owner, name, value)
            if self.settings is not None and name in type(self.settings).model_fields:
                self.settings = self.settings.model_copy(update={name: value})

    # Using the agent

    def act(self, obs: Any, action_mask: Any = None, *, first: bool = False) -> Any:
        """The greedy action for one observation, both in the env's own terms.

        With `stack` or `memory_size`, the run keeps state between calls: pass `first=True` when an episode begins.
        """
        stacked = self._policy_state.push(stack_members(self.agent.observation_space, [obs]), [0] if first else [])
        return self.agent.act_on_batch(stacked, action_mask)

    @validate_arguments
    def evaluate(
        self,
        episodes: Count = 10,
        *,
        seed: Natural = 0,
        env: Any = None,
        max_steps: Count = MAX_EPISODE_STEPS,
        stochastic: bool = False,
    ) -> Evaluation:
        """Play greedy episodes on envs of their own (or on `env`). The same seed gives the same episodes.

        With `stochastic`, actions are sampled as they are in training.
        """
        with self._torch_state(keep=False):
            agent = create_exploring_copy(self.agent, seed) if stochastic else self.agent
            if env is not None:
                with closing(EpisodeEvaluator(EnvSource(env, trained=self.source))) as evaluator:
                    return evaluator.evaluate(agent, episodes, seed, max_steps)
            self._evaluator = self._evaluator or EpisodeEvaluator(self._require_source())
            return self._evaluator.evaluate(agent, episodes, seed, max_steps)

    @validate_arguments
    def watch(self, *, seed: Natural = 0, env: Any = None, max_steps: Count = 1000) -> Episode:
        """Record one greedy episode. As the result of a cell, it opens in the player."""
        with self._torch_state(keep=False):
            source = self._require_source() if env is None else EnvSource(env, trained=self.source)
            return record_episode(self.agent, source, seed, max_steps)

    @validate_arguments
    def plans(self, *, seed: Natural = 0, env: Any = None, max_steps: Count = 1000) -> Plans:
        """`watch`, with the search behind each step. As the result of a cell, it opens in the plan explorer."""
        with self._torch_state(keep=False):
            return record_plans(
                self.agent,
                self._require_source() if env is None else EnvSource(env, trained=self.source),
                seed,
                max_steps,
            )

    def describe_executors(self) -> pd.DataFrame:
        """For each computation that has run: its latest executor, and the reason if that is the eager one."""
        import pandas as pd

        return pd.DataFrame(describe_choices(self.agent.dispatcher.choices, self.agent))

    def close(self) -> None:
        """Stop training and close the envs."""
        if self.session is not None:
            self.session.end("stopped")
        for stage in self.stages:
            if callable(close := getattr(stage, "close", None)):
                close()
        if self._evaluator is not None:
            self._evaluator.close()

    def __repr__(self) -> str:
        return f"Run({self.name}, {self.steps:,} steps)"

    def _open_session(self, steps: int, progress: bool, live: bool) -> Session:
        if self.session is not None:
            self.session.end("stopped")
        self.session = Session(self, self.counted_steps + steps, live)
        if progress:
            display.hook.show_training(self.session)
        return self.session

    @contextmanager
    def _enter_stage_scope(self) -> Iterator[None]:
        if self.missing_code:
            raise ValueError(f"This run can be evaluated, but not trained or saved without {self.missing_code}")
        if self.stages != self._previous_stages:
            self._update_stage_index()
            self._previous_stages = list(self.stages)
        outer, self._is_in_stage = self._is_in_stage, True
        try:
            with self._torch_state():
                yield
        finally:
            self._is_in_stage = outer

    def _advance_stage(self) -> None:
        if self._stage_index >= len(self.stages):
            return
        # Cleared while it runs, so that the next call restarts a stage that raises.
        work, self._stage_iterator = self._stage_iterator, None
        if work is None:
            stage = self.stages[self._stage_index]
            if isinstance(stage, Stage) and type(stage).__call__ is Stage.__call__:
                work = stage.work(self.ctx)
            else:
                stage(self.ctx)
        pause = _FINISHED if work is None else next(work, _FINISHED)
        if pause is _FINISHED:
            self._stage_index += 1
        else:
            self._stage_iterator, self._before_env_step = work, bool(pause)

    def _update_stage_index(self) -> None:
        """The list of stages may have been edited since the run stopped in the middle of an iteration."""
        if self._stage_index == 0 and self._stage_iterator is None:
            return
        remaining = [stage for stage in self._previous_stages[self._stage_index :] if stage in self.stages]
        if not remaining or remaining[0] is not self._previous_stages[self._stage_index]:
            self._stage_iterator = None
        self._stage_index = self.stages.index(remaining[0]) if remaining else len(self.stages)

    def _end_iteration(self, expect_steps: bool) -> bool:
        """Returns whether a stage has asked to stop."""
        ctx = self.ctx
        is_idle = expect_steps and ctx.env_step == self._step_at_iteration
        self._idle_iterations = self._idle_iterations + 1 if is_idle else 0
        self._stage_index, self._step_at_iteration = 0, ctx.env_step
        stop, ctx.stop_requested = ctx.stop_requested, False
        ctx.next_iteration()
        if self._idle_iterations >= _MAX_IDLE_ITERATIONS:
            self._idle_iterations = 0
            raise RuntimeError("train counts env steps, and no stage takes any. Add a Collector, or use run.iterate.")
        return stop

    def _find_setting_owners(self, name: str) -> list[Any]:
        agent = self.agent
        is_ignored = name == "lr" and isinstance(agent, Agent) and not is_setting_applied(agent, name)
        return [
            part
            for part in (self.stages if is_ignored else (agent, *self.stages))
            if name in getattr(part, "tunable", ())
        ]

    def _require_source(self) -> EnvSource:
        if self.source is None:
            raise ValueError("This run has no env to evaluate on; pass env=")
        return self.source


def _exclude_checkpointers(stages: Sequence[Any]) -> list[Any]:
    """Checkpointers may be added or removed between saving and restoring."""
    return [stage for stage in stages if not isinstance(stage, Checkpointer)]

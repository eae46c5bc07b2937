"""Records demonstrations from the keyboard."""

from __future__ import annotations

from typing import Any

import numpy as np

from workbench.core.batch import tree_map
from workbench.core.checks import Count, Natural, Positive, validate_value
from workbench.core.images import ImageEncoder
from workbench.core.spaces import get_image_shape, split_members
from workbench.demos import Demonstrations
from workbench.demos.demonstrations import ENDINGS, take_rows
from workbench.demos.fitting import get_branch_sizes, split_action_columns
from workbench.envs.source import EnvSource
from workbench.imitation.recording import EpisodeRecorder, derive_episode_seed
from workbench.plots.demos import demonstrations
from workbench.plots.style import Figure, create_message_figure
from workbench.training.evaluation.episodes import render_frame, use_headless_drivers
from workbench.training.evaluation.results import MAX_EPISODE_STEPS
from workbench.widgets.keymap import Keymap, Keys, format_key_label
from workbench.widgets.panel import Panel, bundle_scripts, format_value

_MAX_DEFAULT_FPS = 15


class Recorder(Panel):
    """Play an env by keyboard, and keep or discard each episode. The kept ones are `recorder.demos`.

    Args:
        env: a Gymnasium id, a function that makes an env, or an env, of which a copy is played.
        keys: such as `{"a": 0, "d": 2, ("a", "w"): 3, (): 1}`. Without an action for `()`, the env waits for a key.
        fps: steps per second.
    """

    _esm = bundle_scripts("recorder")
    actions = ("press", "keep", "discard", "remove_episode", "restore_episode")

    def __init__(
        self,
        env: Any,
        keys: Keys | None = None,
        *,
        fps: float | None = None,
        seed: int = 0,
        max_steps: int = MAX_EPISODE_STEPS,
    ) -> None:
        source = EnvSource(env)
        keymap, env_copy = Keymap(source.spaces[1], keys), source.create_spare(render=True)
        default_fps = min(env_copy.metadata.get("render_fps") or _MAX_DEFAULT_FPS, _MAX_DEFAULT_FPS)
        checked = (
            validate_value("fps", default_fps if fps is None else fps, Positive),
            validate_value("seed", seed, Natural),
        )
        super().__init__(source.name)
        self._env, self._keymap, (self._fps, self._seed) = env_copy, keymap, checked
        self._max_steps = validate_value("max_steps", max_steps, Count)
        self._encoder = ImageEncoder(source.spaces[0])
        self._kept: list[Demonstrations] = []
        self._removed: set[int] = set()
        self._attempts = self._response_count = 0
        self._begin_episode()

    @property
    def demos(self) -> Demonstrations:
        if not (episodes := self._get_kept_episodes()):
            raise ValueError("No episode has been kept yet. Play one, and click Keep.")
        return Demonstrations.join(episodes)

    def press(self, keys: list[str]) -> None:
        """Take one step if the held `keys`, oldest first, map to a legal action."""
        try:
            action = self._keymap.get_action([key.lower() for key in keys])
            if action is not None and not self._is_episode_over and self._is_legal(action):
                with use_headless_drivers():
                    self._episode.step(tree_map(np.copy, action))
        finally:
            self._response_count += 1
            self.refresh()

    def keep(self) -> None:
        """Keep the episode, even an unfinished one, and begin the next."""
        if self._episode.rewards:
            self._kept.append(self._episode.get_demonstration())
            self._begin_episode()

    def discard(self) -> None:
        self._begin_episode()

    def remove_episode(self, index: int) -> None:
        """Leave an episode out of `demos`. `index` is its number in the widget, which removals do not change."""
        self._removed.add(self._check_index(index))
        self.refresh()

    def restore_episode(self, index: int) -> None:
        """Undo `remove_episode(index)`."""
        self._removed.discard(self._check_index(index))
        self.refresh()

    def figure(self) -> Figure:
        if not self._get_kept_episodes():
            return create_message_figure("Run this cell to play by keyboard")
        return demonstrations(self.demos)

    def refresh(self) -> None:
        episode, envs = self._episode, self._episode.envs
        with use_headless_drivers():
            frame = render_frame(self._env)
        if frame is None and get_image_shape(envs.observation_space):
            frame = self._encoder.encode_frame(envs.obs[0])
        self.state = {
            "title": self._label,
            "fps": self._fps,
            "keys": self._keymap.keys,
            "has_idle_action": self._keymap.get_action([]) is not None,
            "legend": [
                [format_key_label(names), format_value(take_rows(action, 0))]
                for names, action in self._keymap.actions.items()
            ],
            "frame": frame,
            "obs": format_value(split_members(envs.observation_space, envs.obs)[0]),
            "steps": len(episode.rewards),
            "return": format_value(sum(episode.rewards)),
            "ending": ENDINGS[episode.ending] if self._is_episode_over else "",
            "kept": [float(kept.returns[0]) for kept in self._get_kept_episodes()],
            "episodes": [
                {"steps": kept.steps, "ending": ENDINGS[kept.endings[0]], "return": format_value(kept.returns[0])}
                for kept in self._kept
            ],
            "removed": sorted(self._removed),
            "response_count": self._response_count,
        }

    def close(self) -> None:
        if hasattr(self, "_env"):
            self._env.close()
        super().close()

    @property
    def _is_episode_over(self) -> bool:
        return self._episode.over or len(self._episode.rewards) >= self._max_steps

    def _get_kept_episodes(self) -> list[Demonstrations]:
        return [episode for index, episode in enumerate(self._kept) if index not in self._removed]

    def _check_index(self, index: int) -> int:
        if index not in range(len(self._kept)):
            raise IndexError(f"index must be one of the {len(self._kept)} listed episodes, from 0, not {index!r}")
        return int(index)

    def _is_legal(self, action: Any) -> bool:
        space, mask = self._episode.envs.action_space, self._episode.envs.masks()
        branch_offsets = np.cumsum([0, *get_branch_sizes(space)])[:-1]
        return mask is None or bool(mask[0, split_action_columns(space, action)[0][0] + branch_offsets].all())

    def _begin_episode(self) -> None:
        with use_headless_drivers():
            self._episode = EpisodeRecorder(self._env, self._label, derive_episode_seed(self._seed, self._attempts))
        self._attempts += 1
        self.refresh()

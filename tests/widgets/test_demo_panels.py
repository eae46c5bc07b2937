import numpy as np
import pytest
from gymnasium import spaces

import workbench as wb
from tests.demos.files import SPACES, encode_demo, encode_record, encode_vector, random_demos
from tests.toys import Masked
from tests.training.test_cloning import constant
from tests.widgets.test_panels import click, unpack_floats
from workbench.widgets import DemonstrationBrowser, Recorder
from workbench.widgets.keymap import Keymap


def test_recorder_stores_kept_episodes_and_drops_discarded_ones():
    recorder = Recorder("workbench/Catch-v0")
    for decision in ("discard", "keep"):
        for keys in [["arrowleft"], [], ["arrowright"]] * 3:  # the last two come after the end
            click(recorder, "press", keys=keys)
        assert (recorder.state["steps"], recorder.state["ending"]) == (7, "terminated")
        click(recorder, decision)
    click(recorder, "keep")
    assert recorder.demos.actions.tolist() == [0, 1, 2, 0, 1, 2, 0] and not recorder.problem
    paddles = [np.argwhere(frame == 160)[0, 1] // 2 for frame in recorder.demos.episodes[0].obs]
    assert paddles == [4, 3, 3, 4, 3, 3, 4] and recorder.create_snapshot()["image/png"]


def test_recorder_waits_for_a_legal_key():
    recorder = Recorder(Masked)
    for keys in ([], ["3"], ["x"]):
        click(recorder, "press", keys=keys)
    assert (recorder.state["steps"], recorder.state["response_count"], recorder.problem) == (0, 3, "")
    with pytest.raises(ValueError, match="No episode has been kept"):
        _ = recorder.demos


def test_key_combinations_are_mapped_and_validated():
    keymap = Keymap(spaces.Box(0, 4, (2,)), None)
    assert keymap.get_action(["arrowleft", "arrowup"]).tolist() == [[0, 4]]
    assert (keymap.get_action(["arrowright"]).tolist(), keymap.get_action([]).tolist()) == ([[4, 2]], [[2, 2]])
    for keys, message in [({"a": 5}, "not in Discrete"), ({"left": 0}, "Did you mean 'arrowleft'")]:
        with pytest.raises(ValueError, match=message):
            Keymap(spaces.Discrete(2), keys)


def test_browser_finds_disagreements():
    policy, demos = constant(spaces.Discrete(3), [1, 0, 1, 2], [0.0, 1.0, 0.0])
    browser, visited = DemonstrationBrowser(demos + demos, policy), []
    assert browser.state["histograms"][0]["shares"] == [[0.25, 0.5, 0.25], [0, 1, 0]]
    assert (browser.state["agreement"], unpack_floats(browser.state["gaps"]["y"])) == (0.5, [0, 1, 0, 1])
    for _ in range(5):
        click(browser, "next_disagreement")
        visited.append((browser.state["episode"], browser.state["step"]))
    assert visited == [(0, 1), (0, 3), (1, 1), (1, 3), (0, 1)]
    assert browser.state["facts"][:2] == [("expert", "0"), ("clone", "1")] and browser.state["disagrees"]


@pytest.mark.parametrize("space_pair", SPACES)
def test_browser_shows_every_space_up_to_the_final_observation(space_pair):
    demos = random_demos(*space_pair)
    browser = DemonstrationBrowser(demos, wb.Policy(*space_pair, seed=0))
    click(browser, "show", episode=2, step=99)
    assert (browser.state["step"], browser.problem) == (5, "") and browser.create_snapshot()["image/png"]
    if space_pair is SPACES[0]:
        assert unpack_floats(browser.state["sensors"][0]["values"]) == demos.episodes[2].next_obs[-1].tolist()


def test_uploads_are_chunked_and_an_invalid_one_changes_nothing():
    browser = DemonstrationBrowser(policy=wb.Policy(*SPACES[0]))

    def upload(name, data):
        for offset in range(0, len(data), 50):
            arguments = {"name": name, "offset": offset, "size": len(data)}
            browser._handle_custom_msg({"action": "upload", "arguments": arguments}, [data[offset : offset + 50]])

    upload(
        "../crashed.demo",
        encode_demo(
            [encode_record(encode_vector([index]), action=index) for index in range(5)], count=0, trailer=False
        ),
    )
    assert browser.demos.actions.tolist() == [1, 2, 3, 4] and browser.state["title"] == "crashed"
    assert "does not fit" in browser.state["warnings"][0] and "not closed" in browser.state["warnings"][1]
    upload("wrong.demo", bytes(70))
    assert "wrong.demo cannot be read" in browser.problem
    assert (browser.demos.steps, browser.state["received"]) == (4, 0)

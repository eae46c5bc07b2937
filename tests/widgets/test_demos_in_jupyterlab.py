import re

import numpy as np
from gymnasium import spaces
from playwright.sync_api import expect

from tests.demos.files import random_demos
from tests.widgets.lab import needs_chromium, open_notebook

CELLS = [
    """import workbench as wb
recorder = wb.widgets.Recorder("workbench/Catch-v0", {"a": 0, "s": 1, "d": 2})
recorder""",
    "print(recorder.demos.actions.tolist())",
    'wb.widgets.Recorder("Pendulum-v1", fps=30)',
    """demos = recorder.demos
wb.widgets.DemonstrationBrowser(demos, wb.Policy(demos.observation_space, demos.action_space, seed=0))""",
]


@needs_chromium
def test_keyboard_recording_and_demonstration_browser(tmp_path):
    sensors = spaces.Dict({"<b>camera</b>": spaces.Box(0, 255, (200, 200, 3), np.uint8), "ray": spaces.Box(0, 1, (5,))})
    random_demos(sensors, spaces.Box(-1, 1, (2,)), lengths=[50, 50], endings=[1, 2]).save(tmp_path / "large.demos")
    with open_notebook(tmp_path, CELLS) as lab:
        check_step_by_step_recording(lab)
        check_real_time_recording(lab)
        check_browser(lab, tmp_path / "large.demos")
        expect(lab.page.locator(".jp-Cell")).to_have_count(len(CELLS))  # "a" and "d" are notebook shortcuts
        lab.assert_page_is_valid()


def check_step_by_step_recording(lab):
    output, keyboard = lab.run(0), lab.page.keyboard
    steps = output.locator("td").first
    output.get_by_alt_text("the env").click()
    for keys, decision in (("dd", "Backspace"), ("aaddsda", "Enter")):
        for count, key in enumerate(keys, 1):
            keyboard.press(key)
            expect(steps).to_have_text(str(count))
        keyboard.press(decision)
        expect(steps).to_have_text("0")
    expect(output).to_contain_text("1 kept")
    expect(lab.run(1)).to_contain_text("[0, 0, 2, 2, 1, 2, 0]")


def check_real_time_recording(lab):
    output = lab.run(2)
    steps, badge = output.locator("td").first, output.locator(".wb-badge")
    output.get_by_alt_text("the env").click()
    lab.page.keyboard.press("ArrowLeft")
    expect(steps).to_have_text(re.compile(r"\d\d"))  # it keeps stepping without a key
    lab.page.keyboard.press("Escape")
    expect(badge).to_have_text("paused")
    output.get_by_role("button", name="Keep").click()
    expect(output).to_contain_text("1 kept")


def check_browser(lab, file):
    output = lab.run(3)
    image = output.get_by_alt_text("a sensor's image").first
    expect(output).to_contain_text("the clone agrees at")
    first = image.get_attribute("src")
    output.get_by_role("button", name="Next disagreement").click()
    expect(output.locator(".wb-disagrees")).to_be_visible()
    lab.drag(output.get_by_label("step", exact=True), 1)
    expect(output).to_contain_text("the episode is terminated")
    assert image.get_attribute("src") != first
    image.click()
    lab.page.keyboard.press("ArrowLeft")
    expect(output.get_by_label("step", exact=True)).to_have_value("6")

    output.get_by_label("path").fill("nowhere.demo")
    lab.page.keyboard.press("Enter")
    expect(output.get_by_role("alert")).to_contain_text("no file or directory at nowhere.demo")
    assert file.stat().st_size > 12e6  # more than the server takes in one message
    with lab.page.expect_file_chooser() as chooser:
        output.get_by_role("button", name="Upload").click()
    chooser.value.set_files(file)
    expect(output).to_contain_text("2 episodes, 100 steps")
    expect(output).to_contain_text("<b>camera</b>")
    expect(output).to_contain_text("The policy is not shown")

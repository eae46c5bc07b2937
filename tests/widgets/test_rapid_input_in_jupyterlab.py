"""Overlapping keys, taps and double-clicks. The order of events, never the machine's speed, decides each result."""

import pytest
from playwright.sync_api import expect

from tests.widgets.lab import needs_chromium, open_notebook

pytestmark = needs_chromium

CELLS = {
    "setup": """import pathlib, time
import workbench as wb
from tests.toys import Counter, add_episode

def create_recorder(keys):
    return wb.widgets.Recorder(lambda: Counter(10_000), keys, fps=30)

print("ready")""",
    "waiting recorder": 'recorder = create_recorder({"ArrowLeft": 0, "ArrowRight": 1})\nrecorder',
    "real-time recorder": 'recorder = create_recorder({(): 0, "ArrowRight": 1})\nrecorder',
    "actions": 'print("actions", *("".join(map(str, episode.action)) for episode in recorder.demos), "end")',
    "board": """agent = wb.AlphaZero(wb.ConnectFour(), seed=0)
search = agent.search

def search_when_unlocked(*args, **options):
    while pathlib.Path("search.lock").exists():
        time.sleep(0.02)
    return search(*args, **options)

agent.search = search_when_unlocked
wb.widgets.GameBoard(agent, simulations=4)""",
    "inspector": "add_episode(wb.ReplayBuffer(20), range(31))",
    "plans": 'wb.experiment("muzero", "CartPole-v1", simulations=8).plans(max_steps=5)',
}
# Timed by the page, where a 100 ms timer precedes the recorder's longer one however loaded the machine is.
TAP_KEYS = """async (root, keys) => {
  for (const key of keys) {
    for (const type of ["keydown", "keyup"]) {
      root.dispatchEvent(new KeyboardEvent(type, { key, code: key, bubbles: true }));
      await new Promise((resolve) => setTimeout(resolve, 100));
    }
  }
}"""
CLICK_THREE_TIMES = "button => [1, 2, 3].forEach((detail) => button.dispatchEvent(new MouseEvent('click', { detail })))"


@pytest.fixture(scope="module")
def notebook_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("notebook")


@pytest.fixture(scope="module")
def lab(notebook_directory, request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(request.config.rootpath))
        with open_notebook(notebook_directory, CELLS.values(), height=3600) as lab:
            expect(run_cell(lab, "setup")).to_contain_text("ready")
            yield lab
            lab.assert_page_is_valid()
            assert not "".join(lab.page.locator(".wb-error").all_inner_texts())


def run_cell(lab, name):
    return lab.run(list(CELLS).index(name))


def read_actions(lab):
    """The actions of each kept episode, as a string of digits."""
    cell = lab.page.locator(".jp-Cell").nth(list(CELLS).index("actions"))
    prompt = cell.locator(".jp-InputPrompt")
    previous = prompt.inner_text()
    output = run_cell(lab, "actions")
    expect(prompt).not_to_have_text(previous)
    expect(prompt).not_to_contain_text("*")
    expect(output).to_contain_text("end")
    return output.inner_text().split()[1:-1]


def wait_for_more_steps(lab, output, count):
    steps = int(output.locator("td").first.inner_text())
    lab.page.wait_for_function(
        "([root, minimum]) => Number(root.querySelector('td').textContent) >= minimum",
        arg=[output.element_handle(), steps + count],
    )


def test_recorder_handles_taps_overlapping_keys_and_removals(lab):
    output, keyboard = run_cell(lab, "waiting recorder"), lab.page.keyboard
    root = output.locator(".wb-recorder")
    root.focus()
    root.evaluate(TAP_KEYS, ["ArrowLeft", "ArrowLeft", "ArrowRight"] * 2)
    keyboard.press("Enter")
    expect(output).to_contain_text("Episode 0: 6 steps")

    for send, key in [(keyboard.down, "ArrowLeft"), (keyboard.down, "ArrowRight"), (keyboard.up, "ArrowRight")]:
        send(key)
        wait_for_more_steps(lab, output, 6)
    keyboard.up("ArrowLeft")
    keyboard.press("Enter")
    expect(output).to_contain_text("2 kept")

    keyboard.press("ArrowRight")
    keyboard.press("Shift+Enter")
    expect(output.locator(".wb-badge")).to_have_text("paused")
    taps, overlap = read_actions(lab)
    assert (taps, overlap[0], set(overlap.strip("0")), overlap[-1]) == ("001001", "0", {"1"}, "0")

    output.get_by_role("button", name="Remove").first.dblclick(delay=100)
    expect(output).to_contain_text("1 kept")
    assert read_actions(lab) == [taps]
    output.get_by_role("button", name="Restore").click()
    expect(output).to_contain_text("2 kept")


def test_tap_is_one_step_while_the_env_runs_in_real_time(lab):
    output = run_cell(lab, "real-time recorder")
    root = output.locator(".wb-recorder")
    root.focus()
    root.evaluate(TAP_KEYS, ["ArrowRight"] * 4)
    wait_for_more_steps(lab, output, 6)
    lab.page.keyboard.press("Enter")
    expect(output).to_contain_text("1 kept")
    (actions,) = read_actions(lab)
    assert (actions.count("1"), actions[-1]) == (4, "0")


def test_double_click_on_the_board_is_one_move(lab, notebook_directory):
    output, lock = run_cell(lab, "board"), notebook_directory / "search.lock"
    status, cell = output.locator(".wb-badge"), output.locator('[data-cell="3"]')
    own, replies = (output.locator(f'[data-owner="{owner}"]') for owner in ("first", "second"))
    lock.touch()
    cell.dblclick()
    expect(status).to_contain_text("thinking")
    output.locator('[data-cell="5"]').click()
    assert (own.count(), replies.count()) == (1, 0)
    lock.unlink()
    expect(status).to_contain_text("Your move")

    cell.click()  # this time the reply comes between the two clicks
    expect(replies).to_have_count(2)
    lab.page.mouse.down(click_count=2)
    lab.page.mouse.up(click_count=2)
    output.get_by_role("button", name="Undo").dblclick()
    expect(replies).to_have_count(1)
    output.locator('[data-cell="0"]').click()
    expect(replies).to_have_count(2)
    assert own.count() == 2


def test_inspector_names_the_step_shown_and_counts_every_click(lab):
    output = run_cell(lab, "inspector")
    step_id = output.get_by_label("step id")
    step_id.fill("3")
    expect(output).to_contain_text("Only ids 10 to 29 are stored. Showing step 10.")
    step_id.blur()
    expect(step_id).to_have_value("10")
    output.get_by_role("button", name="▶").evaluate(CLICK_THREE_TIMES)
    expect(step_id).to_have_value("13")
    expect(output.get_by_role("row", name="next_obs, after step 15").locator("td")).to_have_text("16")


def test_plan_explorer_keeps_its_rule_and_counts_every_click(lab):
    output = run_cell(lab, "plans")
    output.get_by_label("rule").select_option("Gumbel")
    lab.drag(output.get_by_label("step", exact=True), 1)
    expect(output).to_contain_text("step 4 of 5")
    expect(output.get_by_label("rule")).to_have_value("Gumbel")
    expect(output.locator(".wb-ranking .wb-best")).to_contain_text("★")
    output.get_by_role("button", name="Back").evaluate(CLICK_THREE_TIMES)
    expect(output).to_contain_text("Why simulation 5 went this way")
    output.get_by_role("button", name="Show recorded search").click()
    expect(output.get_by_label("rule")).to_have_value("PUCT")

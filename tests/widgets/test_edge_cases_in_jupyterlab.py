import random
import re

from playwright.sync_api import expect

from tests.widgets.lab import needs_chromium, open_notebook

NAME = "<u>a</u> & $b^{$ " + "long" * 20
CELLS = {
    "names": f"""import workbench as wb
from tests.toys import Counter, assert_runs_equal, create_small_run

name = {NAME!r}
env = type(name, (Counter,), {{}})
game = type("Game", (wb.TicTacToe,), {{"__repr__": lambda game: name}})()
def make():
    made = create_small_run("dqn", lambda: env(7))
    made.stages.append(lambda ctx: ctx.log(**{{name: ctx.iteration % 3}}))
    return made

run = make()
display(run, wb.ReplayBuffer(10), wb.widgets.DemonstrationBrowser(), wb.widgets.Recorder(lambda: env(7)))
wb.widgets.GameBoard(wb.AlphaZero(game))""",
    "train": "run.train(10**7)",
    "await": "await run.start(10**7)\nprint('went on')",
    "same": """run.train(10, progress=False)
other = make()
other.train(run.steps, progress=False)
assert_runs_equal(run, other)
print("same, with", len(run.observers), "widget following")""",
    "crash": """def loss(agent, batch):
    raise ValueError(name)

await create_small_run("dqn", loss=loss).start(100)""",
    "background": "session = run.start(10**7)",
}


@needs_chromium
def test_widgets_handle_markup_names_empty_data_interrupts_errors_and_a_reload(tmp_path, monkeypatch, request):
    monkeypatch.setenv("PYTHONPATH", str(request.config.rootpath))
    with open_notebook(tmp_path, CELLS.values()) as lab:

        def run(cell):
            # Jupyter drops a cell that is queued behind one that fails.
            expect(lab.page.locator(".jp-InputPrompt", has_text="*")).to_have_count(0)
            return lab.run(list(CELLS).index(cell))

        first = check_names_and_empty_states(run)
        check_interrupts(lab, run)
        expect(first.get_by_role("img", name=NAME)).to_be_visible()
        check_training_error(run)
        check_reload(lab, run("background"))
        expect(lab.page.locator(".jp-OutputArea u")).to_have_count(0)
        lab.assert_page_is_valid()


def check_names_and_empty_states(run):
    for _ in range(2):
        output = run("names")
        expect(output.locator(".wb-title", has_text=NAME)).to_have_count(3)
    for text in ("no episode has ended yet", "The buffer is empty", "Open or upload", "0 kept"):
        expect(output.get_by_text(text)).to_be_visible()
    return output


def check_interrupts(lab, run):
    for cell, error in (("train", "KeyboardInterrupt"), ("await", "CancelledError")):
        output = run(cell)
        expect(output.locator(".wb-badge")).to_have_text("running")
        lab.page.wait_for_timeout(random.uniform(0, 50))
        lab.command("notebook:interrupt-kernel")
        expect(output).to_contain_text(error)
        expect(output.locator(".jp-RenderedImage img")).to_be_visible()
    expect(run("same")).to_contain_text("same, with 1 widget following")


def check_training_error(run):
    output = run("crash")
    expect(output).to_contain_text(f"ValueError: {NAME}")
    expect(output.locator(".jp-RenderedImage img")).to_be_visible()
    expect(output).not_to_contain_text("Training failed")  # the cell's own traceback is enough


def check_reload(lab, output):
    badge = output.locator(".wb-badge")
    output.get_by_role("button", name="Pause").click()
    expect(badge).to_have_text("paused")
    lab.save_notebook()
    lab.page.reload()
    expect(badge).to_have_text("paused")
    expect(output.locator(".wb-series").first).to_have_attribute("data-points", re.compile(r"\d\d"))
    output.get_by_role("button", name="Stop").click()
    expect(output.locator(".jp-RenderedImage img")).to_be_visible()

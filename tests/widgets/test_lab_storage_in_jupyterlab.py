import re

from playwright.sync_api import expect

from tests.widgets.lab import needs_chromium, open_notebook


@needs_chromium
def test_lab_keeps_its_runs_through_double_clicks_and_a_kernel_restart(tmp_path):
    with open_notebook(tmp_path, ["import workbench as wb\nwb.Lab()"]) as lab:
        output = lab.run(0)
        form = output.locator(".wb-lab")
        start_runs_with_double_clicks(form)
        check_hover_readout(form)
        remove_with_double_click_and_undo(form)
        pause_new_run(form, output)
        expected_progress = form.locator(".wb-run output").all_inner_texts()

        lab.restart_kernel()
        lab.run(0)
        expect(output.locator(".wb-dashboard")).to_have_count(0)
        expect(form.locator(".wb-badge")).to_have_text(["finished", "finished", "interrupted"])
        expect(form.locator(".wb-run output")).to_have_text(expected_progress)
        expect(form.locator(".wb-series").first).to_have_attribute("data-points", re.compile(r"\d\d"))
        continue_stored_runs(form, output)
        lab.assert_page_is_valid()


def start_runs_with_double_clicks(form):
    form.get_by_label("hidden", exact=True).fill("8")
    for run_count, steps in enumerate(("400", "900"), 1):
        form.get_by_label("steps", exact=True).fill(steps)
        form.get_by_role("button", name="Start run").dblclick()
        expect(form.locator(".wb-badge")).to_have_text(["finished"] * run_count)
    expect(form.locator(".wb-run output")).to_have_text(["400 steps", "900 steps"])


def check_hover_readout(form):
    """Both runs have the same seed, so their curves are equal until the first one ends."""
    chart = form.get_by_role("img", name="runs")
    readouts = {0.3: r"^run 1: ([\d.]+) run 2: \1 at [123]\d\d$", 0.85: r"^run 2: [\d.]+ at [678]\d\d$"}
    for fraction, expected in readouts.items():
        chart.hover(position={"x": chart.bounding_box()["width"] * fraction, "y": 50})
        expect(form.locator(".wb-readout")).to_have_text(re.compile(expected))


def remove_with_double_click_and_undo(form):
    form.get_by_role("button", name="Remove").first.dblclick(delay=150)
    expect(form.locator(".wb-removed-run")).to_contain_text(["Removed 1. dqn"])
    form.get_by_role("button", name="Undo").dblclick()
    expect(form.locator(".wb-run-name")).to_contain_text(["1. dqn", "2. dqn"])
    expect(form.get_by_role("alert")).to_have_text("")


def pause_new_run(form, output):
    form.get_by_label("steps", exact=True).fill("1e7")
    form.get_by_role("button", name="Start run").click()
    expect(output.locator(".wb-dashboard .wb-steps")).to_have_text(re.compile(r"^[1-9].* / 10,000,000"))
    output.get_by_role("button", name="Pause").dblclick(delay=150)
    expect(form.locator(".wb-badge")).to_have_text(["finished", "finished", "paused"])


def continue_stored_runs(form, output):
    form.get_by_role("button", name="1. dqn").click()
    form.get_by_role("button", name="Episode").click()
    expect(output.locator(".wb-player")).to_contain_text("run 1, DQN on CartPole-v1, at step 400")
    form.get_by_label("steps", exact=True).fill("100")
    form.get_by_role("button", name="Train more").dblclick()
    expect(output.locator(".wb-player")).to_contain_text("run 1, DQN on CartPole-v1, at step 500")
    form.get_by_role("button", name="3. dqn").click()
    form.get_by_role("button", name="Train more").click()
    expect(form.locator(".wb-run output")).to_contain_text(["500 steps", "900 steps", "/ 10,000,100 steps"])

import re

from playwright.sync_api import expect

from tests.widgets.lab import needs_chromium, open_notebook

CELLS = [
    """import workbench as wb
run = wb.experiment("sac", "workbench/Maze-v0", hindsight=True, prioritized=True, hidden=(32,), warmup_steps=100)
await run.start(10_000_000)""",
    "print(run.agent.lr > 0.02, run.history.changes.setting.tolist(), run.session.state)",
    "run.watch()",
    "wb.widgets.BufferInspector(run)",
    "wb.widgets.HindsightExplorer(run)",
    """other = wb.experiment("ppo", "CartPole-v1")
sessions = [*globals().get("sessions", []), other.start(10_000_000)]""",
    """other.stages.append(lambda ctx: getattr(ctx, "<b>bold</b>"))
print([session.state for session in sessions])""",
]


@needs_chromium
def test_dashboard_player_inspector_and_hindsight_explorer(tmp_path):
    with open_notebook(tmp_path, CELLS, height=3600) as lab:
        check_dashboard(lab)
        check_player(lab)
        check_inspector(lab)
        check_hindsight_explorer(lab)
        check_background_training(lab)
        lab.assert_page_is_valid()


def check_dashboard(lab):
    output = lab.run(0)
    curve, steps = output.locator(".wb-series").first, output.locator(".wb-steps")
    expect(output.get_by_role("img", name="actor_loss")).to_be_visible()
    expect(curve).not_to_have_attribute("data-points", curve.get_attribute("data-points"))
    expect(output).to_contain_text(re.compile(r"steps/s · .* left"))

    output.get_by_role("button", name="Pause").click()
    expect(output.locator(".wb-badge")).to_have_text("paused")
    paused_at = steps.get_attribute("data-steps")
    lab.page.wait_for_timeout(1000)
    assert steps.get_attribute("data-steps") == paused_at
    output.get_by_role("button", name="Step").click()
    expect(steps).not_to_have_attribute("data-steps", paused_at)
    expect(output.locator(".wb-badge")).to_have_text("paused")
    assert int(steps.get_attribute("data-steps")) - int(paused_at) <= 8

    output.get_by_role("img", name="episode return").hover()
    expect(output.locator(".wb-readout").first).to_contain_text(" at ")
    lab.drag(output.get_by_label("lr", exact=True), 0.9)
    expect(output.locator(".wb-mark-label").first).to_contain_text("lr → 0.0")
    output.get_by_role("button", name="Continue").click()
    expect(output.locator(".wb-badge")).to_have_text("running")
    output.get_by_role("button", name="Stop").click()
    expect(output.locator(".jp-RenderedImage img")).to_be_visible()
    expect(lab.run(1)).to_contain_text("True ['lr'] stopped")


def check_player(lab):
    output = lab.run(2)
    frame = output.get_by_alt_text("the env")
    first = frame.get_attribute("src")
    expect(output).to_contain_text("Q-values")
    output.get_by_role("button", name="Play").click()
    expect(frame).not_to_have_attribute("src", first)
    lab.drag(output.get_by_label("step"), 0)
    frame.click()
    lab.page.keyboard.press("ArrowRight")
    expect(output.get_by_label("step")).to_have_value("1")
    lab.drag(output.get_by_label("step"), 1)
    expect(output).to_contain_text("the episode is over")


def check_inspector(lab):
    output = lab.run(3)
    step, probability = output.get_by_label("step id"), output.locator(".wb-readout").first
    step.fill("7")
    expect(output.locator(".wb-strip .wb-this")).to_have_attribute("title", re.compile("step 7,"))
    output.locator(".wb-ring").click(position={"x": 40, "y": 150})  # an empty slot shows the newest step
    expect(output.locator(".wb-strip .wb-this")).not_to_have_attribute("title", re.compile("step 7,"))
    expect(probability).not_to_have_text("1")
    lab.drag(output.get_by_label("alpha"), 0)
    expect(probability).to_have_text("1")


def check_hindsight_explorer(lab):
    output = lab.run(4)
    expect(output.locator(".wb-substitute")).to_have_count(4)
    output.get_by_label("strategy").select_option("final")
    lab.drag(output.get_by_label("k", exact=True), 1)
    expect(output.locator(".wb-substitute")).to_have_count(12)
    assert len(set(output.locator(".wb-goal").all_inner_texts()[1:])) == 1


def check_background_training(lab):
    for _ in range(2):
        output = lab.run(5)
        expect(output.locator(".wb-badge")).to_have_text("running")
        lab.page.wait_for_timeout(500)
    expect(lab.run(6)).to_contain_text("['stopped', 'running']")
    expect(output).to_contain_text("Training failed")
    expect(output).to_contain_text("<b>bold</b>")

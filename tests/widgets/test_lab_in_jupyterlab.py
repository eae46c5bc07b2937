import re

from playwright.sync_api import expect

from tests.widgets.lab import needs_chromium, open_notebook

CELLS = [
    "import workbench as wb\nlab = wb.Lab()\nlab",
    """import torch
exec(lab.code(1).replace("run.train(", "run.train(progress=False, steps="))
print("same:", all(map(torch.equal, run.agent.parameters(), lab.runs[0].agent.parameters())), run.agent.updates > 0)""",
    """import os, time

def stuck(agent, batch):
    while agent.env_step > 700 and not os.path.exists("go"):
        time.sleep(0.1)
    return wb.dqn_loss(agent, batch)

def broken(agent, batch):
    raise ValueError("<b>my bug</b>")

study = wb.sweep("dqn", "CartPole-v1", {"loss": [broken, wb.dqn_loss, stuck]}, seeds=2, steps=1000, workers=1)""",
]


@needs_chromium
def test_lab_form_training_code_export_and_study(tmp_path):
    with open_notebook(tmp_path, CELLS) as lab:
        lab.page.context.grant_permissions(["clipboard-read", "clipboard-write"])
        output = lab.run(0)
        train_from_form(lab, output)
        check_overlay_and_views(output)
        expect(lab.run(1)).to_contain_text("same: True True")
        check_sweep_overview(lab.run(2), tmp_path)
        lab.assert_page_is_valid()


def start_run(form, **texts):
    for name, text in texts.items():
        form.get_by_label(name, exact=True).fill(text)
    form.get_by_role("button", name="Start run").click()


def train_from_form(lab, output):
    form, dashboard = output.locator(".wb-lab"), output.locator(".wb-dashboard")
    start_run(form, gamma="<b>2</b>")
    expect(form.get_by_role("alert")).to_contain_text("gamma='<b>2</b>'")
    form.get_by_label("prioritized").check()
    expect(form.locator(".wb-edited").get_by_label("prioritized")).to_be_checked()  # once the kernel has answered
    start_run(form, gamma="0.9", hidden="16", steps="1e7")
    expect(form.locator(".wb-series").first).to_have_attribute("data-points", re.compile(r"\d\d"))
    expect(dashboard.get_by_role("img", name="loss")).to_be_visible()
    lab.drag(dashboard.get_by_label("lr", exact=True), 0.2)
    expect(dashboard.locator(".wb-mark-label").first).to_contain_text("lr →")
    dashboard.get_by_role("button", name="Stop").click()
    expect(form.locator(".wb-badge")).to_have_text("stopped")
    form.get_by_role("button", name="Copy as code").click()
    expect(form).to_contain_text("copied")
    code = lab.page.evaluate("navigator.clipboard.readText()")
    assert re.search(r"gamma=0.9, prioritized=True, hidden=\(16,\)\)\nrun.train\(.*\)\nrun.set\(lr=", code), code


def check_overlay_and_views(output):
    form = output.locator(".wb-lab")
    form.get_by_role("button", name="Buffer").click()
    expect(output.locator(".wb-ring")).to_be_visible()
    form.get_by_label("algorithm").select_option("gumbel-muzero")
    expect(form.get_by_label("simulations")).to_have_value("8")
    start_run(form, steps="1000")
    expect(form.locator(".wb-badge")).to_have_text(["stopped", "finished"])
    expect(form.locator(".wb-series")).to_have_count(2)
    form.get_by_role("button", name="Search").click()
    expect(output).to_contain_text("imagined")
    form.get_by_role("button", name="Episode").click()
    expect(output.locator(".wb-player")).to_contain_text("search policy")
    form.get_by_role("button", name="1. dqn").click()
    expect(output.locator(".wb-player")).to_contain_text("Q-values")
    form.get_by_role("button", name="Remove").last.click()
    expect(form.locator(".wb-series")).to_have_count(1)


def check_sweep_overview(output, directory):
    expect(output.locator("header")).to_contain_text("2 finished · 1 running · 1 waiting · 2 failed")
    output.get_by_text("loss=broken, seed 0 failed").click()
    expect(output.locator("pre").first).to_contain_text("ValueError: <b>my bug</b>")
    (directory / "go").touch()
    expect(output.locator(".jp-RenderedImage img")).to_be_visible()

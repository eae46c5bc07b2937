from playwright.sync_api import expect

from tests.widgets.lab import needs_chromium, open_notebook

CELLS = [
    """import os, time
import workbench as wb

def create_run(stop_file):
    run = wb.experiment("dqn", "CartPole-v1", hidden=(8,), warmup_steps=10**6)

    def stop_on_file(ctx):
        time.sleep(0.05)
        ctx.stop_requested = os.path.exists(stop_file)

    run.stages.append(stop_on_file)
    return run

run = create_run("stop-background")
display(run, wb.widgets.BufferInspector(run), wb.Lab())""",
    "session = run.start(10**6)",
    "create_run('stop-blocking').train(10**6)",
    "open('expected.txt', 'w').write(wb.widgets.Dashboard(run).create_snapshot()['image/png']);",
]


@needs_chromium
def test_saved_notebook_has_current_figures_after_reloads_and_opens_without_its_kernel(tmp_path):
    with open_notebook(tmp_path, CELLS, height=4000) as lab:
        panels = lab.run(0)
        expect(panels.locator(".wb")).to_have_count(3)
        background = lab.run(1)
        expect(background.locator(".wb-badge")).to_have_text("running")
        lab.save_notebook()
        blocking = lab.run(2)  # its output is not in the saved file
        expect(blocking.locator(".wb-badge")).to_have_text("running")

        lab.page.reload()
        expect(lab.page.locator(".jp-Cell")).to_have_count(len(CELLS))
        (tmp_path / "stop-blocking").touch()
        expect(blocking.locator(".jp-RenderedImage img")).to_be_visible()
        expect(panels.locator(".wb")).to_have_count(3)
        expect(background.locator(".wb-badge")).to_have_text("running")
        (tmp_path / "stop-background").touch()
        expect(background.locator(".jp-RenderedImage img")).to_be_visible()

        lab.save_notebook()  # requests the figures, which the kernel draws before it runs the next cell
        lab.run(3)
        expect(lab.page.locator(".jp-InputPrompt").nth(3)).to_have_text("[4]:")
        cells, expected_figure = lab.save_notebook(), (tmp_path / "expected.txt").read_text()
        assert [[sorted(output.data) for output in cell.outputs] for cell in cells[:3]] == [
            [["image/png", "text/plain"]] * output_count for output_count in (3, 1, 1)
        ]
        assert [cell.outputs[0].data["image/png"] == expected_figure for cell in cells[:3]] == [True, True, False]
        expect(panels.locator(".wb")).to_have_count(3)

        lab.command("application:close")
        expect(lab.page.locator(".jp-Cell")).to_have_count(0)
        lab.command("docmanager:open", path=lab.path.name)
        expect(panels.locator(".wb")).to_have_count(3)

        lab.reopen_without_kernel()
        expect(lab.page.locator(".jp-RenderedImage img")).to_have_count(5)
        expect(lab.page.locator(".jp-OutputArea-output")).to_have_count(5)
        assert lab.errors == []

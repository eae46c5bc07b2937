from playwright.sync_api import expect

from tests.widgets.lab import needs_chromium, open_notebook

CELLS = [
    """import workbench as wb
game = wb.ConnectFour()
wb.mcts(*wb.game_model(game, game.start()[None]), 1000)""",
    'wb.widgets.GameBoard(wb.experiment("alphazero", game), simulations=50)',
    'wb.experiment("sampled-efficientzero", "Pendulum-v1").plans(max_steps=20)',
    """board = [[3, 4, 5, 6], [4, 5, 6, 10], [5, 6, 7, 8], [9, 9, 3, 4]]
wb.mcts(*wb.game_model(wb.Game2048(), [board]), 40, solve=True)""",
]


@needs_chromium
def test_tree_explorer_game_board_and_plan_explorer(tmp_path):
    with open_notebook(tmp_path, CELLS, height=4200) as lab:
        check_tree_explorer(lab, lab.run(0))
        check_game_board(lab.run(1))
        check_plan_explorer(lab, lab.run(2))
        check_chance_nodes_and_proofs(lab.run(3))
        lab.assert_page_is_valid()
        assert not "".join(lab.page.locator(".wb-error").all_inner_texts())


def check_tree_explorer(lab, output):
    nodes = output.locator(".wb-tree .wb-node")
    expect(nodes).to_have_count(1001)
    output.get_by_role("button", name="Back").click()
    expect(nodes).to_have_count(1000)
    expect(output).to_contain_text("Why simulation 999 went this way")
    output.locator('[data-node="3"]').click(force=True)
    expect(output.locator('.wb-board [data-owner="first"]')).to_have_count(1)
    output.locator('[data-node="3"]').dblclick(force=True)
    expect(nodes).not_to_have_count(1000)
    output.get_by_role("button", name="Whole tree").click()
    lab.drag(output.get_by_label("replay"), 0)
    expect(nodes).to_have_count(1)
    output.get_by_label("rule").select_option("Gumbel")
    expect(output).to_contain_text("g + logit")
    lab.drag(output.get_by_label("simulations"), 0)
    expect(nodes).to_have_count(2)


def check_chance_nodes_and_proofs(output):
    expect(output).to_contain_text("proven to be a best move, with a return of 1024")
    expect(output.locator(".wb-board")).to_contain_text("1024")
    expect(output.locator("polygon.wb-node")).to_have_count(2)
    expect(output.locator(".wb-proven")).to_have_count(6)


def check_game_board(output):
    output.locator('[data-cell="3"]').click()
    expect(output.locator('[data-cell="38"]')).to_have_attribute("data-owner", "first")
    expect(output.locator('[data-owner="second"]')).to_have_count(1)
    assert sum(map(int, output.locator(".wb-board b").all_inner_texts())) == 50
    output.get_by_role("button", name="Undo").click()
    expect(output.locator('[data-owner="none"]')).to_have_count(42)


def check_plan_explorer(lab, output):
    expect(output).to_contain_text("step 0 of 20")
    lab.drag(output.get_by_label("step", exact=True), 1)
    expect(output).to_contain_text("step 19 of 20")
    expect(output.get_by_role("img", name="reward")).to_be_visible()
    output.locator(".wb-drawn").last.click(force=True)
    expect(output.locator(".wb-path-name")).to_contain_text("→")

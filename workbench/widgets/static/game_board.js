export default createWidget((root, requestAction, { title }) => {
  const status = html("span", { class: "wb-badge", role: "status" });
  const undo = createButton("Undo", () => requestAction("undo"));
  const [table, side] = [html("div"), html("div")];
  const simulationSlider = createSlider("simulations", (simulations) => requestAction("think", { simulations }));
  const createRestartButton = (first) => createButton(first ? "New game: you first" : "New game: agent first", () => requestAction("restart", { first }));
  root.append(
    createHeader("Game", title, status, createButtonGroup(undo, createRestartButton(true), createRestartButton(false))),
    html("div", { class: "wb-columns" }, table, html("div", { class: "wb-wide" }, simulationSlider, side)),
  );

  let latest = null;
  let pending = null; // the clicked move and the state's revision then, until the kernel publishes another revision

  // A fast agent replies between the two clicks of a double-click, so the second is identified by `detail`.
  const createMoveHandler = (move) => (event) => {
    if (event.detail > 1 || pending) return;
    pending = { move, revision: latest.revision };
    requestAction("click_move", { move: move.action, revision: latest.revision });
    draw(latest);
  };

  // The state to draw until the kernel has applied `move`: the user's piece in its cell, and no move available.
  function previewMove(state, { cell }) {
    const columns = state.board[0].length;
    const addPiece = (row, y) => row.map((piece, x) => piece || (y * columns + x === cell ? 1 - 2 * state.side : 0));
    const board = cell === null ? state.board : state.board.map(addPiece);
    return { ...state, board, last: cell, thinking: true, moves: [], thought: [] };
  }

  function draw(next) {
    latest = next;
    if (pending?.revision !== next.revision) pending = null;
    const state = pending ? previewMove(next, pending.move) : next;
    const columns = state.board[0].length;
    const getColumnMoves = (cell) => state.moves.filter((move) => move.cell !== null && move.cell % columns === cell % columns);
    // In a game with gravity, the whole column is clickable.
    const hasGravity = state.action_count === columns && state.moves.every((move) => move.cell !== null && move.action === move.cell % columns);
    const total = sum(state.thought.map((move) => move.visits));
    const board = createBoardView(state.board, 380, (node, cell) => {
      const move = hasGravity ? getColumnMoves(cell)[0] : state.moves.find((candidate) => candidate.cell === cell);
      const searchedMove = state.thought.find((candidate) => candidate.cell === cell);
      if (searchedMove) node.append(html("b", {}, formatCount(searchedMove.visits)));
      node.classList.toggle("wb-last", cell === state.last);
      if (!move) return;
      populateNode(node, { class: `${node.className} wb-open`, onclick: createMoveHandler(move) }, []);
      if (move.cell === cell) populateNode(node, { role: "button", "aria-label": move.name }, []);
    });
    const isCellMove = (move) => move.cell !== null && state.moves.find((candidate) => candidate.cell === move.cell) === move;
    const moveButtons = state.moves.filter((move) => !isCellMove(move)).map((move) => createButton(move.name, createMoveHandler(move)));
    const createVisitBar = (move) => html("div", { class: "wb-share" }, html("i", { style: `width: ${(100 * move.visits) / total}%` }));
    const rows = state.thought.map((move) => [move.name, formatCount(move.visits), formatNumber(move.q, 2), createVisitBar(move)]);

    const turn = state.thinking ? ["The agent is thinking… ", createColouredText(1 - state.side, "●")] : ["Your move ", createColouredText(state.side, "●")];
    status.replaceChildren(...(state.outcome ? [state.outcome] : turn));
    undo.disabled = !state.can_undo || state.thinking;
    simulationSlider.set({ low: 1, high: Math.max(2000, state.simulations), value: state.simulations, log: true, isInteger: true });
    table.replaceChildren(board, html("div", { class: "wb-row" }, moveButtons));
    side.replaceChildren(
      ...(rows.length
        ? [
            html("p", {}, "The agent's last search, with its choice in bold. Q is the reward that it expects from a move."),
            html("div", { class: "wb-scroll" }, createTable(["move", "visits", "Q", ""], rows, true)),
          ]
        : [html("p", { class: "wb-muted" }, state.outcome ? "" : "After each reply, the agent's visits appear here and on the board.")]),
    );
  }

  return draw;
});

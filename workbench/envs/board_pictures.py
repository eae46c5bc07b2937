"""Renders a game board as an image."""

import numpy as np
from PIL import Image, ImageDraw

_BACKGROUND, _EMPTY, _FIRST_PLAYER, _SECOND_PLAYER = "#e2e8f0", "#f8fafc", "#3b82f6", "#f06a16"
_CELL_PIXELS, _TEXT_PIXELS = 60, 400


def reshape_to_grid(board: np.ndarray) -> np.ndarray:
    """Reshape `board` to [rows, columns], stacking leading axes vertically."""
    return board.reshape(-1, board.shape[-1])


def convert_to_json(board: np.ndarray | str) -> list[list[float]] | str:
    """What a widget draws for the result of `Game.describe_board`."""
    return board if isinstance(board, str) else reshape_to_grid(board).tolist()


def render_board(board: np.ndarray | str) -> np.ndarray:
    """Return an image [H, W, 3] with a disc per nonzero cell, labelled with its magnitude unless that is 1.

    A text is drawn as it is.
    """
    if isinstance(board, str):
        return _render_text(board)
    grid = reshape_to_grid(board)
    image = Image.new("RGB", (grid.shape[1] * _CELL_PIXELS, grid.shape[0] * _CELL_PIXELS), _BACKGROUND)
    draw = ImageDraw.Draw(image)
    for (row, column), piece in np.ndenumerate(grid):
        x, y, radius = (column + 0.5) * _CELL_PIXELS, (row + 0.5) * _CELL_PIXELS, 0.42 * _CELL_PIXELS
        draw.ellipse(
            (x - radius, y - radius, x + radius, y + radius),
            _FIRST_PLAYER if piece > 0 else _SECOND_PLAYER if piece else _EMPTY,
        )
        if abs(piece) not in (0, 1):
            label = f"{abs(piece):.3g}" if grid.dtype.kind == "f" else str(abs(piece))
            draw.text((x, y), label, "white", anchor="mm", font_size=_CELL_PIXELS / max(3, len(label) * 0.8))
    return np.asarray(image)


def _render_text(text: str) -> np.ndarray:
    """The image has a fixed size, as the frames of a video must."""
    image = Image.new("RGB", (_TEXT_PIXELS, _TEXT_PIXELS), _EMPTY)
    draw, lines = ImageDraw.Draw(image), text.splitlines() or [""]
    height = _TEXT_PIXELS / max(len(lines) + 1, 0.6 * (max(map(len, lines)) + 2), 12)
    for row, line in enumerate(lines):
        for column, character in enumerate(line):  # the default font is not monospaced
            draw.text(
                ((column + 1.5) * 0.6 * height, (row + 1) * height),
                character,
                "black",
                anchor="mm",
                font_size=0.8 * height,
            )
    return np.asarray(image)

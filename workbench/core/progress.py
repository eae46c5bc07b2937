"""Text progress bars."""

import sys
from typing import Any

from tqdm import tqdm

REDIRECTED_INTERVAL_SECONDS = 60


def create_progress_bar(*args: Any, **options: Any) -> Any:
    """Return a `tqdm` on stderr. A file or pipe keeps every refresh, so there it refreshes once a minute."""
    is_notebook_stream = type(sys.stderr).__module__.startswith("ipykernel.")
    if not (is_notebook_stream or sys.stderr.isatty()):
        options |= {"mininterval": REDIRECTED_INTERVAL_SECONDS, "miniters": 0}
    return tqdm(*args, **options)

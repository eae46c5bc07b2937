"""Runs notebooks and saves their outputs, with each widget's figure in place of the widget."""

import sys
import time

import nbformat
from nbclient import NotebookClient

for path in sys.argv[1:]:
    notebook, began = nbformat.read(path, as_version=4), time.perf_counter()
    NotebookClient(notebook, store_widget_state=False, record_timing=False, coalesce_streams=True).execute()
    for cell in notebook.cells:
        for output in cell.get("outputs", []):
            output.get("data", {}).pop("application/vnd.jupyter.widget-view+json", None)
    nbformat.write(notebook, path)
    print(f"{path}: {time.perf_counter() - began:.0f} s")

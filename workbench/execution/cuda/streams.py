"""Spreads operators over streams, so that a graph runs independent kernels at the same time."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import torch

from workbench.execution.cuda.operators import Operator, get_address

STREAM_COUNT = 4


def assign_streams(operators: Sequence[Operator], stream_count: int) -> list[tuple[int, list[int]]]:
    """For each operator: its stream, and the indices of the operators on other streams that it must wait for."""
    writers: dict[int, int] = {}
    readers: dict[int, list[int]] = defaultdict(list)
    last_indices = [-1] * stream_count
    schedule: list[tuple[int, list[int]]] = []
    for index, operator in enumerate(operators):
        read, written = (
            set(map(get_address, part)) for part in (operator.iterate_inputs(), operator.iterate_written())
        )
        dependencies = {writers[address] for address in read | written if address in writers}
        dependencies.update(*(readers.pop(address, ()) for address in written))
        # Continue the latest chain that it depends on, or else take the stream that has been idle longest.
        stream = last_indices.index(max(dependencies.intersection(last_indices), default=min(last_indices)))
        latest = {schedule[other][0]: other for other in sorted(dependencies)}
        schedule.append((stream, [other for other_stream, other in latest.items() if other_stream != stream]))
        last_indices[stream] = index
        writers |= dict.fromkeys(written, index)
        for address in read - written:
            readers[address].append(index)
    return schedule


def launch_concurrently(operators: Sequence[Operator], launch: Callable[[Operator], None]) -> None:
    """Call `launch` for each of `operators` in order, on streams that fork from the current one and join it again."""
    main_stream, streams = torch.cuda.current_stream(), [torch.cuda.Stream() for _ in range(STREAM_COUNT)]
    for stream in streams:
        stream.wait_stream(main_stream)
    events: list[torch.cuda.Event] = []
    try:
        for operator, (stream_index, awaited) in zip(operators, assign_streams(operators, STREAM_COUNT), strict=True):
            with torch.cuda.stream(stream := streams[stream_index]):
                for index in awaited:
                    stream.wait_event(events[index])
                launch(operator)
                events.append(stream.record_event())
    finally:  # a capture cannot end before its streams have joined
        for stream in streams:
            main_stream.wait_stream(stream)

"""The data of a run as JSON, with its arrays and tensors concatenated in one block of bytes."""

from __future__ import annotations

import dataclasses
import json
import math
from array import array
from collections import Counter, OrderedDict, defaultdict, deque
from typing import Any

import numpy as np
import torch
from gymnasium import Space

from workbench.agents.rewards import GAIL, RND, Curiosity
from workbench.core.array_files import Arrays
from workbench.core.batch import Batch
from workbench.core.evaluation import Evaluation
from workbench.core.plain_data import NotPlainDataError, PlainData, parse_numeric_dtype
from workbench.core.read_only import ReadOnlyList
from workbench.core.schedules import Cosine, Linear
from workbench.core.space_json import space_from_json, space_to_json
from workbench.demos import Demonstrations
from workbench.nets.optimizers import AdamConfig
from workbench.nets.recurrent import Sequences
from workbench.replay import Record
from workbench.search import PUCT, Gumbel

RECORDS: dict[str, Any] = {
    "Linear": Linear,
    "Cosine": Cosine,
    "AdamConfig": AdamConfig,
    "GAIL": GAIL,
    "Curiosity": Curiosity,
    "RND": RND,
    "PUCT": PUCT,
    "Gumbel": Gumbel,
    "Demonstrations": Demonstrations,
    "Evaluation": Evaluation,
    "Record": Record,
    "Sequences": Sequences,
}
"""The only classes that decoding can construct, by their names in a file."""
_RECORD_NAMES = {record_class: name for name, record_class in RECORDS.items()}
_TENSOR_TYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}


class CheckpointCodec(PlainData):
    """Tensors that were on an accelerator are read onto `device`."""

    def __init__(self, block: Any = None, device: str | torch.device = "cpu") -> None:
        self._block, self.device = bytearray() if block is None else block, device

    def to_arrays(self, tree: Any) -> dict[str, np.ndarray]:
        """The arrays of a file: `tree` as JSON, and the block that its encoded values refer to."""
        return {"tree": np.frombuffer(json.dumps(tree).encode(), np.uint8), "block": np.frombuffer(self._block, "u1")}

    @staticmethod
    def from_file(file: Arrays) -> tuple[CheckpointCodec, Any]:
        """The inverse of `to_arrays`."""
        return CheckpointCodec(file.view("block")), json.loads(file.view("tree").tobytes())

    def encode(self, value: Any) -> Any:
        value_type = type(value)
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            self._block += np.ascontiguousarray(value).reshape(-1).view(np.uint8).data
            return {"at": len(self._block) - value.nbytes, "dtype": value.dtype.str, "shape": value.shape}
        if isinstance(value, torch.Tensor):
            if is_trained(value) or value.layout != torch.strided:
                raise NotPlainDataError("a parameter or a sparse tensor")
            raw = self.encode(value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy())
            return {"tensor": raw, "dtype": str(value.dtype), "shape": list(value.shape), "cpu": value.is_cpu}
        if value_type is array:
            return {"typed": self.encode(np.array(value)), "code": value.typecode}
        if value_type is deque:
            return {"deque": self.encode(list(value)), "most": value.maxlen}
        if value_type is ReadOnlyList:
            return self.encode(list(value))
        if value_type is Batch:
            return {"batch": self.encode(dict(value.items()))}
        if isinstance(value, Space):
            return {"space": space_to_json(value)}
        if value_type in _RECORD_NAMES:
            fields = {field.name: self.encode(getattr(value, field.name)) for field in dataclasses.fields(value_type)}
            return {"record": _RECORD_NAMES[value_type], "fields": fields}
        return super().encode(dict(value) if value_type in (Counter, OrderedDict, defaultdict) else value)

    def decode(self, value: Any) -> Any:
        match value:
            case {"at": offset, "dtype": name, "shape": shape}:
                flat = np.frombuffer(self._block, parse_numeric_dtype(name), math.prod(shape), offset)
                return flat.reshape(shape).copy()
            case {"tensor": raw, "dtype": name, "shape": shape, "cpu": cpu}:
                data, dtype = torch.from_numpy(self.decode(raw)), _TENSOR_TYPES[name]
                tensor = data.view(dtype).reshape(shape) if len(data) else torch.zeros(0, dtype=dtype).reshape(shape)
                return tensor.clone().to("cpu" if cpu else self.device)
            case {"typed": items, "code": code}:
                return array(code, self.decode(items).tobytes())
            case {"deque": items, "most": max_length}:
                return deque(self.decode(items), max_length)
            case {"batch": fields}:
                return Batch.wrap(self.decode(fields))
            case {"space": space}:
                return space_from_json(space)
            case {"record": name, "fields": fields}:
                return RECORDS[name](**{field: self.decode(item) for field, item in fields.items()})
        return super().decode(value)


def is_trained(value: Any) -> bool:
    """Whether an optimiser may hold this very object."""
    return isinstance(value, torch.nn.Parameter) or (
        isinstance(value, torch.Tensor) and value.requires_grad and value.is_leaf
    )

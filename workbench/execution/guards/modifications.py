"""Counts the changes to watched dicts and to any function's code or defaults, through CPython's watcher API.

While the count is unchanged, the hundreds of guards on namespaces need no check. The callbacks are machine code,
because CPython calls them with exceptions pending, and for each function that it creates.
"""

import atexit
import ctypes
import gc
from types import MappingProxyType
from typing import Any

from llvmlite import binding

# The events that count: all but PyDict_EVENT_DEALLOCATED (5), and those after PyFunction_EVENT_DESTROY (1).
_CALLBACKS = """
@modification_count = global i64 0

define i32 @count_if(i1 %condition) {
  %increment = zext i1 %condition to i64
  %old = load i64, i64* @modification_count
  %new = add i64 %old, %increment
  store i64 %new, i64* @modification_count
  ret i32 0
}

define i32 @on_dict_event(i32 %event, i8* %dict, i8* %key, i8* %value) {
  %counts = icmp ne i32 %event, 5
  %status = call i32 @count_if(i1 %counts)
  ret i32 %status
}

define i32 @on_function_event(i32 %event, i8* %function, i8* %value) {
  %counts = icmp sgt i32 %event, 1
  %status = call i32 @count_if(i1 %counts)
  ret i32 %status
}
"""

binding.initialize_native_target()
binding.initialize_native_asmprinter()
_engine = binding.create_mcjit_compiler(
    binding.parse_assembly(_CALLBACKS),
    binding.Target.from_triple(binding.get_process_triple()).create_target_machine(jit=True),
)
_engine.finalize_object()
_api = ctypes.pythonapi
_dict_watcher_id = _api.PyDict_AddWatcher(ctypes.c_void_p(_engine.get_function_address("on_dict_event")))
_function_watcher_id = _api.PyFunction_AddWatcher(ctypes.c_void_p(_engine.get_function_address("on_function_event")))
atexit.register(_api.PyDict_ClearWatcher, _dict_watcher_id)  # before the callbacks' code is freed
atexit.register(_api.PyFunction_ClearWatcher, _function_watcher_id)

modification_count = ctypes.c_int64.from_address(_engine.get_global_value_address("modification_count"))


def watch_dict(table: Any) -> None:
    """From now on, each change to `table`, a dict or the namespace of a class, raises `modification_count`."""
    if type(table) is MappingProxyType:
        (table,) = gc.get_referents(table)
    _api.PyDict_Watch(_dict_watcher_id, ctypes.py_object(table))

"""The protobuf messages of an ML-Agents .demo file, with only the fields that we use."""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

BEHAVIOUR_OFFSET = 33
"""The metadata and its length are padded to this many bytes."""
CHANNELS_FIRST, CHANNELS_LAST = [1, 2, 2], [2, 2, 1]
"""An image's `axes`: 1 is a plain axis and 2 a spatial one."""

# Each field is (number, type); "*" marks a list. Those called old_ belong to earlier releases.
_MESSAGES: dict[str, dict[str, tuple[int, str]]] = {
    "UntypedMessage": {},
    "Metadata": {
        "api_version": (1, "int32"),
        "name": (2, "string"),
        "records": (3, "int32"),
        "episodes": (4, "int32"),
        "mean_reward": (5, "float"),
    },
    "Behaviour": {
        "old_stack": (2, "int32"),
        "old_action_sizes": (3, "int32*"),
        "old_cameras": (4, "Camera*"),
        "old_is_continuous": (6, "int32"),
        "name": (7, "string"),
        "actions": (9, "ActionSpec"),
    },
    "Camera": {"width": (1, "int32"), "height": (2, "int32"), "grey": (3, "bool")},
    "ActionSpec": {"continuous": (1, "int32"), "discrete": (2, "int32"), "branches": (3, "int32*")},
    "Record": {"info": (1, "AgentInfo"), "action": (2, "Action")},
    "AgentInfo": {
        "old_vector": (1, "float*"),
        "old_images": (2, "bytes*"),
        "old_action": (4, "float*"),
        "reward": (7, "float"),
        "done": (8, "bool"),
        "out_of_time": (9, "bool"),
        "forbidden": (11, "bool*"),
        "observations": (13, "Observation*"),
        "group_reward": (15, "float"),
        "is_placeholder": (2000, "bool"),  # our extension for a missing final observation; ML-Agents skips it
    },
    "Observation": {
        "shape": (1, "int32*"),
        "compression": (2, "int32"),
        "png": (3, "bytes"),
        "floats": (4, "Floats"),
        "channel_mapping": (5, "int32*"),
        "axes": (6, "int32*"),
        "name": (8, "string"),
    },
    "Floats": {"values": (1, "float*")},
    "Action": {"old_action": (1, "float*"), "continuous": (6, "float*"), "discrete": (7, "int32*")},
}


def _create_message_classes() -> list[Any]:
    file = descriptor_pb2.FileDescriptorProto(name="demo.proto", package="demo", syntax="proto3")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for field_name, (number, declared) in fields.items():
            field, type_name = message.field.add(name=field_name, number=number), declared.removesuffix("*")
            field.label = field.LABEL_OPTIONAL if type_name == declared else field.LABEL_REPEATED
            if type_name in _MESSAGES:
                field.type, field.type_name = field.TYPE_MESSAGE, f".demo.{type_name}"
            else:
                field.type = getattr(field, f"TYPE_{type_name.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return [
        message_factory.GetMessageClass(pool.FindMessageTypeByName(f"demo.{name}"))
        for name in ("UntypedMessage", "Metadata", "Behaviour", "Record", "AgentInfo")
    ]


UntypedMessage, Metadata, Behaviour, Record, AgentInfo = _create_message_classes()


def encode_varint(length: int) -> bytes:
    """Encode `length` as a varint: seven bits per byte, least significant first."""
    return bytes([length]) if length < 128 else bytes([length & 127 | 128]) + encode_varint(length >> 7)

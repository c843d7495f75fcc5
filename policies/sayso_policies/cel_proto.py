"""The part of CEL's `cel.expr.CheckedExpr` message that holds the syntax tree.

The published classes come in xds-protos, which overwrites files of OpenTelemetry's exporters when both are installed.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# Each field is `number:name:type`. A star marks a repeated field, and a bar a member of the message's `kind`.
_MESSAGES = {
    "Any": "2:value:CheckedExpr",
    "CheckedExpr": "4:expr:Expr",
    "Expr": "3:constant:|Constant 4:ident:|Ident 5:select:|Select 6:call:|Call 7:list:|List 8:struct:|Struct "
    "9:loop:|Comprehension",
    "Constant": "1:null:|int32 2:bool:|bool 3:int:|int64 4:uint:|uint64 5:double:|double 6:string:|string "
    "7:bytes:|bytes",
    "Ident": "1:name:string",
    "Select": "1:operand:Expr 2:field:string 3:test_only:bool",
    "Call": "1:target:Expr 2:function:string 3:args:*Expr",
    "List": "1:elements:*Expr",
    "Struct": "2:entries:*Entry",
    "Entry": "3:map_key:Expr 4:value:Expr",
    "Comprehension": "1:iter_var:string 2:iter_range:Expr 3:accu_var:string 4:accu_init:Expr 6:loop_step:Expr "
    "7:result:Expr",
}


def _envelope() -> Any:
    file, Field = descriptor_pb2.FileDescriptorProto(name="cel", syntax="proto3"), descriptor_pb2.FieldDescriptorProto
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name, oneof_decl=[{"name": "kind"}] * ("|" in fields))
        for number, field_name, spec in (field.split(":") for field in fields.split()):
            kind = spec.lstrip("*|")
            message.field.add(
                name=field_name,
                number=int(number),
                label=Field.LABEL_REPEATED if "*" in spec else Field.LABEL_OPTIONAL,
                type=Field.TYPE_MESSAGE if kind in _MESSAGES else getattr(Field, f"TYPE_{kind.upper()}"),
                type_name=f".{kind}" if kind in _MESSAGES else None,
                oneof_index=0 if "|" in spec else None,
            )
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Any"))


_ENVELOPE = _envelope()


def root_of(serialized: bytes) -> Any:
    """The top `Expr` of a serialized CEL program."""
    return _ENVELOPE.FromString(serialized).value.expr

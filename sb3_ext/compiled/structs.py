"""Objects whose annotated attributes Python and kernels both read and write, by the same names.

numba unpacks every array of a tuple on each call, and its own classes hide their fields from Python. A
``Struct`` crosses as one address, so a kernel can take a whole replay buffer in about a microsecond.
"""

import ctypes
import zlib
from operator import attrgetter
from typing import Any, ClassVar, get_type_hints

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.core.typing.templates import AttributeTemplate
from numba.np.numpy_support import as_dtype

_SCALARS = {int: types.int64, float: types.float64, bool: types.boolean}
_C_TYPES = {int: ctypes.c_int64, float: ctypes.c_double, bool: ctypes.c_bool}


class StructType(types.Type):
    """numba's view of a ``Struct``: each field's type, and the 8-byte word at which it starts."""

    def __init__(self, name: str, fields: dict[str, tuple[Any, int]]) -> None:
        self.fields = fields
        super().__init__(f"{name}_{zlib.crc32(repr(fields).encode()):08x}")


def numba_type(hint: Any) -> Any:
    """The type of a field or an argument: a scalar, a ``Struct``, or what its annotation carries."""
    return _SCALARS.get(hint) or getattr(hint, "_numba_type_", None) or hint.__metadata__[0]


class Struct:
    """Annotate the fields, and give them by name. A scalar that is left out has its default, or is zero."""

    _numba_type_: ClassVar[StructType]
    _defaults: ClassVar[dict[str, Any]]
    _Block: ClassVar[type[ctypes.Structure]]

    def __init_subclass__(cls) -> None:
        fields, cls._defaults, n_words = {}, {}, 0
        layout: list[tuple[str, Any]] = []
        for name, hint in get_type_hints(cls, include_extras=True).items():
            if name.startswith("_"):
                continue
            kind, _ = fields[name] = numba_type(hint), n_words
            if hint in _SCALARS:
                cls._defaults[name] = getattr(cls, name, 0)
            setattr(cls, name, _scalar(name, hint) if hint in _SCALARS else _Reference(name, kind))
            size = 5 + 2 * kind.ndim if isinstance(kind, types.Array) else 1
            layout.append((name, _C_TYPES.get(hint, ctypes.c_int64 * size)))
            layout += [(f"after {name}", ctypes.c_char * 7)] * (hint is bool)
            n_words += size
        cls._Block = type("Block", (ctypes.Structure,), {"_fields_": layout})
        cls._numba_type_ = StructType(cls.__name__, fields)

    def __init__(self, **fields: Any) -> None:
        self._block = self._Block()
        self._address = ctypes.addressof(self._block)
        for name, value in (self._defaults | fields).items():
            setattr(self, name, value)

    @property
    def address(self) -> int:
        return self._address

    def __getstate__(self) -> dict[str, Any]:
        own = {name: value for name, value in vars(self).items() if name not in ("_address", "_block")}
        return own | {name: getattr(self, name) for name in self._defaults}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Struct.__init__(self, **state)


def _scalar(name: str, kind: type) -> property:
    """Reading it runs no Python."""

    def write(struct: Struct, value: Any) -> None:
        setattr(struct._block, name, kind(value))

    return property(attrgetter(f"_block.{name}"), write)


class _Reference:
    """An array or another struct. Python reads it as any attribute, which also keeps it alive."""

    def __init__(self, name: str, kind: Any) -> None:
        self.name, self.kind = name, kind
        self.dtype = as_dtype(kind.dtype) if isinstance(kind, types.Array) else None

    def __set__(self, struct: Struct, value: Any) -> None:
        if isinstance(value, Struct):
            fits = value._numba_type_ is self.kind
        else:  # numba's own look at its type would take much of a call to predict
            fits = value.dtype == self.dtype and value.ndim == self.kind.ndim and value.flags.carray
        if not fits:
            given = extending.typeof_impl(value, None)
            raise TypeError(f"{type(struct).__name__}.{self.name} must be {self.kind}, got {given}")
        vars(struct)[self.name] = value
        if isinstance(value, Struct):
            words = [value._address]
        else:  # as numba lays an array out, with no owner
            words = [0, 0, value.size, value.itemsize, value.ctypes.data, *value.shape, *value.strides]
        getattr(struct._block, self.name)[:] = words


@extending.register_model(StructType)
class _Model(extending.models.PrimitiveModel):
    def __init__(self, manager: Any, struct_type: StructType) -> None:
        super().__init__(manager, struct_type, cgutils.intp_t.as_pointer())


def _interned(c: Any, text: str) -> Any:
    """A Python string that is made once. A fresh one would miss Python's cache of attributes at each call."""
    builder, module, pyobj = c.builder, c.builder.module, c.pyapi.pyobj
    kept = cgutils.add_global_variable(module, pyobj, module.get_unique_name("interned"))
    kept.linkage, kept.initializer = "internal", pyobj(None)
    with cgutils.if_unlikely(builder, cgutils.is_null(builder, builder.load(kept))):
        kind = ir.FunctionType(pyobj, [c.pyapi.cstring])
        intern = cgutils.get_or_insert_function(module, kind, "PyUnicode_InternFromString")
        builder.store(builder.call(intern, [c.context.insert_const_string(module, text)]), kept)
    return builder.load(kept)


@extending.unbox(StructType)
def _unbox(struct_type: StructType, value: Any, c: Any) -> Any:
    address = c.pyapi.object_getattr(value, _interned(c, "_address"))
    pointer = c.builder.bitcast(c.pyapi.long_as_voidptr(address), cgutils.intp_t.as_pointer())
    c.pyapi.decref(address)
    return extending.NativeValue(pointer)


@extending.infer_getattr
class _Fields(AttributeTemplate):
    key = StructType

    def generic_resolve(self, struct_type: StructType, name: str) -> Any:  # type: ignore[override]
        return struct_type.fields[name][0] if name in struct_type.fields else None


def _field(context: Any, builder: Any, struct_type: StructType, pointer: Any, name: str) -> tuple[Any, Any]:
    kind, start = struct_type.fields[name]
    word = builder.gep(pointer, [cgutils.intp_t(start)])
    return kind, builder.bitcast(word, context.get_data_type(kind).as_pointer())


@extending.lower_getattr_generic(StructType)
def _get(context: Any, builder: Any, struct_type: StructType, pointer: Any, name: str) -> Any:
    kind, field = _field(context, builder, struct_type, pointer, name)
    value = context.unpack_value(builder, kind, field)
    if isinstance(kind, types.Array):  # with an owner that is plainly null, no references are counted
        value = builder.insert_value(value, value.type.elements[0](None), 0)
    return value


@extending.lower_setattr_generic(StructType)
def _set(context: Any, builder: Any, signature: Any, arguments: Any, name: str) -> None:
    (struct_type, given), (pointer, value) = signature.args, arguments
    kind, field = _field(context, builder, struct_type, pointer, name)
    assert kind in _SCALARS.values(), "only Python can keep an array alive"
    context.pack_value(builder, kind, context.cast(builder, value, given, kind), field)

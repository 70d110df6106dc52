"""Writing a model so that no reader ever sees a part of it."""

import tempfile
import uuid
from pathlib import Path

import onnx
import onnx_ir as ir

from ..errors import AdapterError
from ..graph import wire

EXTERNAL_FROM = 2**31 - 2**26  # bytes of weights: a protobuf ends at 2 GiB, and the nodes need some of that


def unused_name(path: Path) -> Path:
    """`path`, or if that is taken, one like it."""
    return path.with_suffix(f".{uuid.uuid4().hex[:6]}{path.suffix}") if path.exists() else path


def save(model: ir.Model, path: Path, data: Path) -> None:
    """Large weights go to `data`, beside it. The model is moved into place last, once `onnx.checker` accepts it."""
    size = sum(value.const_value.nbytes for value in model.graph.initializers.values() if value.const_value is not None)
    with tempfile.TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent) as folder:
        draft = Path(folder, path.name)
        try:
            if size < EXTERNAL_FROM:
                _stream(model, draft)
            else:
                ir.save(model, draft, format="protobuf", external_data=data.name)
                onnx.checker.check_model(draft)
                draft.with_name(data.name).replace(data)
        except onnx.checker.ValidationError as error:
            raise AdapterError(f"onnx.checker refuses the export: {error}") from None
        draft.replace(path)


def _stream(model: ir.Model, path: Path) -> None:
    """The checker sees the large weights as inputs. They are taken out of `model`, and written one at a time."""
    weights = {}
    for name, value in list(model.graph.initializers.items()):
        if (weight := value.const_value) is not None and weight.nbytes >= wire.LARGE:
            del model.graph.initializers[name]
            value.dtype, value.shape, weights[name] = weight.dtype, ir.Shape(weight.shape.numpy()), weight.numpy()
            model.graph.inputs.append(value)
    rest = ir.to_proto(model)
    onnx.checker.check_model(rest)
    del rest.graph.input[len(rest.graph.input) - len(weights) :]
    with path.open("wb") as file:
        wire.write(file, rest, weights)

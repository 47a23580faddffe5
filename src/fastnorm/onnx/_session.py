"""`InferenceSession`."""

import contextlib
import functools
import os
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from fastnorm._graph.constant import Constant
from fastnorm._graph.memory import Arena, return_freed_memory
from fastnorm._graph.quantize import Quantize
from fastnorm._graph.warmup import warm_up_model
from fastnorm._runtime.threads import on_team, team_of
from fastnorm.onnx._importer import is_known
from fastnorm.onnx._interface import PROVIDER, ModelMetadata, NodeArg, Port
from fastnorm.onnx._quantizing import mark_weights
from fastnorm.onnx._report import describe
from fastnorm.onnx._samples import Feed, usual_feeds, varied_feeds
from fastnorm.onnx._stages import Chain, Engine, Slot
from fastnorm.onnx._steps import Reader, every_step, opsets_of

_MOST_CHAINS = 64  # each for one choice of outputs and of inputs, beyond which all are forgotten


def _load(model: Any) -> tuple[onnx.ModelProto, Path | None]:
    if isinstance(model, onnx.ModelProto):
        return model, None
    if not isinstance(model, (str, os.PathLike, bytes, bytearray, memoryview)):
        raise TypeError(f"model is a {type(model).__name__}, expected a path, bytes or a ModelProto")
    path = Path(model).absolute() if isinstance(model, (str, os.PathLike)) else None
    try:
        return onnx.ModelProto.FromString(path.read_bytes() if path else bytes(model)), path  # type: ignore[arg-type]
    except DecodeError:
        raise ValueError(f"{path or 'model'} is damaged, or is not an ONNX file") from None


def _is_cpu(provider: Any) -> bool:
    return bool((provider if isinstance(provider, str) else provider[0]) == PROVIDER)


def _own(result: Any, taken: set[int]) -> Any:
    """A new array, which no input, constant or other result shares."""
    if isinstance(result, list):
        return [_own(each, set(map(id, result))) for each in result]
    if isinstance(result, np.ndarray) and (id(result) in taken or not result.flags.owndata):
        result = result.copy()
    taken.add(id(result))
    return result


def _release(constants: Mapping[Any, Constant]) -> None:
    for constant in constants.values():
        constant.release()
    return_freed_memory()


class InferenceSession:
    """An ONNX model as native programs, used as ONNX Runtime's session is. Any number of threads may share it.

    Parameters
    ----------
    model : path, bytes or onnx.ModelProto
        A model with external data needs its path.
    sess_options : SessionOptions, optional
        Or ONNX Runtime's own.
    providers : list, optional
        It must hold "CPUExecutionProvider".
    provider_options : list, optional
        No effect.
    quantize : str or dict, optional
        A format of `fastnorm.pack_weight` for the linear layers, of which the last keep "q8_0". Or a dict from
        ``fnmatch`` patterns, on the names of weights and nodes, to formats or None; the first match wins.
    skip_padding : bool
        Do not compute the positions that the attention mask hides, and give zeros for them. Without it, they are
        skipped only where no output depends on them.

    Examples
    --------
    >>> import numpy as np, onnx.parser
    >>> model = onnx.parser.parse_model('<opset_import: ["": 20]> g (float[n] x) => (float[n] y) { y = Softmax(x) }')
    >>> InferenceSession(model).run(None, {"x": np.ones(2, np.float32)})
    [array([0.5, 0.5], dtype=float32)]
    """

    __module__ = "fastnorm.onnx"

    def __init__(
        self,
        model: str | os.PathLike[str] | bytes | onnx.ModelProto,
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Any] | None = None,
        *,
        quantize: Quantize = None,
        skip_padding: bool = False,
    ) -> None:
        if providers and not any(map(_is_cpu, [providers] if isinstance(providers, str) else providers)):
            raise ValueError(f"providers is {providers}, expected {PROVIDER!r} among them")
        threads = sess_options.intra_op_num_threads if sess_options else 0
        self._team = team_of(threads) if threads else None
        proto, path = _load(model)
        if not proto.graph.output:
            raise ValueError(f"{path or 'model'} is damaged or empty: it has no graph with outputs")
        opsets, newest = opsets_of(proto.opset_import), onnx.defs.onnx_opset_version()
        reader = Reader(proto.functions, path)
        self._body, self._engine = (
            reader.body(proto.graph, opsets),
            Engine(reader.constants, Arena(), bool(skip_padding)),
        )
        for step in every_step(self._body.steps):
            if not is_known(step) or ("." not in step.op and step.opset > newest):
                raise NotImplementedError(
                    f"{step}: neither fastnorm nor ONNX knows that operator in opset {step.opset}"
                )
        if quantize is not None:
            mark_weights(self._body, reader.constants, quantize)
        self._inputs = {each.name: Port(each) for each in proto.graph.input}
        self._outputs = {each.name: Port(each) for each in proto.graph.output}
        self._optional = {name: None for name, port in self._inputs.items() if port.type.startswith("optional")}
        self._metadata = ModelMetadata.of(proto)
        self._chains: dict[tuple[Any, ...], Chain] = {}
        weakref.finalize(self._engine.arena, _release, reader.constants).atexit = False
        del proto, reader
        return_freed_memory()

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        """Compute some outputs, as new arrays.

        Parameters
        ----------
        output_names : list of str or None
            None asks for all.
        input_feed : dict
            An array for each input. An axis that the file leaves open may change at every call.
        run_options : optional
            No effect.

        Returns
        -------
        list of numpy.ndarray
        """
        if not isinstance(input_feed, Mapping) or isinstance(output_names, str):
            raise TypeError("run takes a list of the outputs' names or None, and then a dict of the inputs")
        key: tuple[Any, ...] = tuple(output_names or ()), *input_feed
        known = self._chains.get(key)
        chain = known or self._new_chain(key[0], key[1:])
        values: dict[Any, Any] = {name: self._inputs[name].checked(value) for name, value in input_feed.items()}
        taken = set(map(id, values.values()))
        values = self._optional | values
        results = on_team(self._team, chain.run, values) if self._team else chain.run(values)
        if not known:
            return_freed_memory()
        return [_own(each, taken) for each in results]

    def _new_chain(self, outputs: tuple[str, ...], fed: Sequence[str]) -> Chain:
        for kind, names, known in ("output", outputs, self._outputs), ("input", fed, self._inputs):
            if unknown := [name for name in names if name not in known]:
                raise ValueError(f"the model has no {kind} {unknown[0]!r}, expected some of {list(known)}")
        given = {*fed, *self._optional}
        if missing := [each.name for each in self.get_inputs() if each.name not in given]:
            raise ValueError(f"input_feed lacks the inputs {missing}")
        slots = [Slot(name, self._inputs[name].sizes) for name in sorted(given)]
        chain = Chain(self._engine, self._body.steps, slots, outputs or self._body.outputs)
        if len(self._chains) >= _MOST_CHAINS:
            self._chains = {}
        return self._chains.setdefault((outputs, *fed), chain)

    def get_inputs(self) -> list[NodeArg]:
        """Return the inputs that a call must feed, each with ``name``, ``shape`` and ``type``."""
        return [port.described() for name, port in self._inputs.items() if name not in self._engine.constants]

    def get_outputs(self) -> list[NodeArg]:
        """Return the outputs, each with ``name``, ``shape`` and ``type``."""
        return [port.described() for port in self._outputs.values()]

    def get_overridable_initializers(self) -> list[NodeArg]:
        """Return the inputs that have a value in the file, and that a call may feed."""
        return [port.described() for name, port in self._inputs.items() if name in self._engine.constants]

    def get_modelmeta(self) -> ModelMetadata:
        """Return the file's producer, description, version and ``custom_metadata_map``."""
        return self._metadata

    def get_providers(self) -> list[str]:
        """Return ``["CPUExecutionProvider"]``."""
        return [PROVIDER]

    def report(self) -> str:
        """Say what was fused, and name each node that is not native, with the reason.

        It describes the latest path through the model. Before the first call, it makes one with inputs of its own.

        Returns
        -------
        str
        """
        if not self._chains:
            with contextlib.suppress(ValueError):
                self._usual_feed()
        return describe(
            self._body, [stage for chain in list(self._chains.values())[-1:] for stage in chain.latest_stages()]
        )

    def _needed(self) -> list[Port]:
        return [self._inputs[each.name] for each in self.get_inputs() if each.name not in self._optional]

    def _usual_feed(self, shapes: Mapping[str, Sequence[int]] | None = None) -> Feed:
        """Inputs on which the model has just run."""
        errors, chains = [], self._chains.copy()
        for feed in usual_feeds(self._needed(), shapes):
            try:
                self.run(None, feed)
                return feed
            except (IndexError, TypeError, ValueError) as error:
                errors.append(error)
                self._chains = chains.copy()
        raise ValueError(f"the model does not run on inputs that are all ones: {errors[0]}") from errors[0]

    def _warm_up(self) -> None:
        """For `fastnorm.warmup`."""
        types = {each.dtype for each in self._engine.constants.values()} | {each.dtype for each in self._needed()}
        feeds = varied_feeds(self._needed(), self._usual_feed())
        warm_up_model((functools.partial(self.run, None, feed) for feed in feeds), types)

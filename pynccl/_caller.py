"""The calls of fixed size: a hot path for repeats, and the general one behind it."""

from __future__ import annotations

from typing import Any

import numpy as np

from . import _group, _state
from ._array import Array
from ._block import Block
from ._call import Call
from ._claims import overlap
from ._dtypes import DType, Shape
from ._interop import buffers
from ._memory import pool_of
from ._recipes import Recipe, rank_argument
from ._region import Region
from ._request import Request, dtype_of, shape_of
from ._session import Session
from ._signature import Signature
from ._stream import Stream, line_of
from ._thread import current
from ._timeline import Timeline
from ._work import unfinished

_MOST_RECIPES = 1024
_ndarray = np.ndarray


class Caller:
    """Makes one communicator's calls of fixed size."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.runtime = session.runtime
        self._on_cpu = not session.runtime.is_gpu
        self._borrowed = Block(pool_of(self.runtime), 0, 0)  # stands for all foreign memory
        self._recipes: dict[object, Recipe] = {}
        self._quick: dict[object, Recipe] = {}  # those of the default mode that can be repeated

    def forget_shortcuts(self) -> None:
        self._quick.clear()
        for recipe in self._recipes.values():
            recipe.repeat = recipe.now = None

    def fixed(
        self, name: str, op: Any, peer: Any, variant: Any, x: Any, out: Any, stream: Any
    ) -> Any:
        """The hot path: a call like an earlier one, on plain arrays. The rest is `general`."""
        kind = type(x)
        # The type of `peer` is in the key because True and 1.0 equal 1, and are no ranks.
        if kind is _ndarray and self._on_cpu and stream is None and current.plain:
            try:
                recipe = self._quick[name, op, peer, variant, x.shape, x.dtype, type(peer)]
            except (KeyError, TypeError):
                return self.general(name, op, peer, variant, x, out, None)
            if unfinished or (now := recipe.now) is None:
                pass
            elif out is None:
                result = np.empty(recipe.out_shape, x.dtype) if recipe.writes else None
                if now(x, result):
                    return result
            elif (
                type(out) is _ndarray
                and out.shape == recipe.out_shape
                and out.dtype == recipe.dtype
                and now(x if recipe.reads else None, out)
            ):
                return out if recipe.writes else None
        elif kind is Array and type(out) is Array:
            session, runtime = self.session, self.runtime
            line = session.home if stream is None and current.plain else self._other_line(stream)
            try:
                recipe = self._quick[name, op, peer, variant, x._shape, x._dtype, type(peer)]
            except (KeyError, TypeError):
                return self.general(name, op, peer, variant, x, out, stream)
            if (
                line is not None
                and out._shape == recipe.out_shape
                and out._dtype == recipe.dtype
                and x._block.runtime is out._block.runtime is runtime
                and recipe.reads
                and recipe.writes
                and not (out._readonly or (line.exposed and runtime.capturing(line.handle)))
                and session.repeat_on(recipe, x, out, line)
            ):
                return out
        elif stream is not None and out is not None and kind is not Array and not self._on_cpu:
            try:
                if self._repeat_foreign(name, op, peer, variant, x, out, stream):
                    return out
            except (KeyError, TypeError, ValueError):
                pass  # the general path knows what to say
        return self.general(name, op, peer, variant, x, out, stream)

    def _repeat_foreign(
        self, name: str, op: Any, peer: Any, variant: Any, x: Any, out: Any, stream: Any
    ) -> bool:
        """Another library's GPU arrays on a named stream, which need no order kept for them."""
        if current.calls is not None or current.deterministic is not None or unfinished:
            return False
        runtime, line = self.runtime, line_of(stream, self.runtime)
        if (
            type(out) is Array
            or not self._quick
            or (line.exposed and runtime.capturing(line.handle))
        ):
            return False
        written = buffers.on_gpu(out, line, True, False)
        read = written if x is out else buffers.on_gpu(x, line, False, False)
        if read is None or written is None or read[1] is not None or written[1] is not None:
            return False
        source, target = read[0], written[0]
        recipe = self._quick[name, op, peer, variant, source.shape, source.dtype, type(peer)]
        if not (
            target.shape == recipe.out_shape
            and target.dtype == recipe.dtype
            and recipe.reads
            and recipe.writes
            and source.contiguous()
            and target.contiguous()
            and not target.readonly
        ):
            return False
        block, pool = self._borrowed, self._borrowed.pool
        pool.sweep_now_and_then()
        try:
            return self.session.repeat_on(
                recipe,
                Region._over(block, source.address, recipe.in_bytes, source.shape, recipe.dtype),
                Region._over(block, target.address, recipe.out_bytes, target.shape, recipe.dtype),
                line,
            )
        except BaseException:  # it may have been launched with no ticket behind it
            _state.leaked.append((source, target))
            raise
        finally:
            pool.keep((source, target), {line: line.issued})

    def _other_line(self, stream: Any) -> Timeline | None:
        """The stream that the user chose, if that is all that sets this call apart."""
        if current.calls is not None or current.deterministic is not None:
            return None
        if stream is None:
            return current.streams.get(self.runtime, self.session.home)
        ours = type(stream) is Stream and stream._line.runtime is self.runtime
        return stream._line if ours else None

    def recipe(
        self, name: str, op: Any, peer: Any, variant: Any, shape: Shape, dtype: DType, *extra: Any
    ) -> Recipe:
        """The recipe of a call, from the cache if it can be. `extra` is its `Signature`, if any."""
        session = self.session
        mode = session.deterministic if current.deterministic is None else current.deterministic
        key = (name, op, peer, variant, shape, dtype)
        try:
            recipe = self._recipes.get((key, type(peer), mode, *extra))
        except TypeError:  # an unhashable argument, which the cookbook will refuse
            recipe = None
        if recipe is None:
            shown: Signature | None = extra[0] if extra else None
            recipe = session.cookbook.fixed(*key, deterministic=mode, shown=shown)
            if len(self._recipes) >= _MOST_RECIPES:
                self._recipes.clear()
                self._quick.clear()
            self._recipes[key, type(peer), mode, *extra] = recipe
        elif recipe.repeat is not None and mode == session.deterministic and not extra:
            self._quick[*key, type(peer)] = recipe
        return recipe

    def general(
        self,
        name: str,
        op: Any,
        peer: Any,
        variant: Any,
        x: Any,
        out: Any,
        stream: Any,
        *shown: Signature,
    ) -> Any:
        with Request(self.session, shown[0].name if shown else name, stream) as request:
            if x is None and name == "scatter" and out is not None and peer != self.session.rank:
                x = out
                source = request.buffer(out, writing=True)
                shape = self.session.cookbook.joined(shape_of(source), tiled=variant)
            elif x is None:
                raise TypeError(
                    "x is None; pass an array" + ", or off the root an out" * (name == "scatter")
                )
            else:
                source = request.buffer(x, writing=out is x)
                shape = shape_of(source)
            recipe = self.recipe(name, op, peer, variant, shape, dtype_of(source), *shown)
            target, result = (
                (source, x) if name == "recv" else request.output(recipe, x, source, out)
            )
            call = request.call(recipe, source, target)
            if current.calls is not None:
                _group.submit(call)
                return result
        if recipe.repeat is None or not self._repeat(call):
            _group.submit(call)
        if out is None and not recipe.out_shape and isinstance(x, buffers.SCALARS):
            return None if result is None else result[()]
        return result

    def _repeat(self, call: Call) -> bool:
        """Use the recipe's shortcut for buffers that had to be looked at first."""
        session, line, source, target = call.session, call.line, call.source, call.target
        if unfinished or call.capturing or call.snapshot or call.followers:
            return False
        on_host = isinstance(source, _ndarray), isinstance(target, _ndarray)
        if not call.blocks:
            pool_of(self.runtime).sweep_now_and_then()
            return session.repeat_on(call.recipe, source, target, line)  # type: ignore[arg-type]
        if self.runtime.is_gpu or on_host != (source is not None, target is not None):
            return False
        native = all(each is None or each.dtype.isnative for each in (source, target))  # type: ignore[union-attr]
        now = call.recipe.now
        return native and line.retired == line.issued and now is not None and now(source, target)

    def send_recv(self, x: Any, dest: Any, source: Any, out: Any, stream: Any) -> Any:
        session, calls = self.session, []
        with Request(session, "send_recv", stream) as request:
            if x is None and (dest is not None or out is None):
                raise TypeError("x is None; pass an array")
            sent = None if x is None else request.buffer(x, writing=False)
            model = sent if out is None else request.buffer(out, writing=True)
            assert model is not None
            if sent is not None and dtype_of(sent) != dtype_of(model):
                raise TypeError(
                    f"out has dtype {dtype_of(model)}, but x has {dtype_of(sent)}; convert one"
                )
            halves = [("send", "dest", dest, sent), ("recv", "source", source, model)]
            result = out
            for side, word, peer, buffer in halves:
                if peer is None or buffer is None:
                    continue
                peer = rank_argument(word, peer, session.size)
                shape, dtype = shape_of(buffer), dtype_of(buffer)
                hidden = side == "send" and source is not None
                shown = Signature("send_recv", shape, dtype, None, peer, side, internal=hidden)
                recipe = self.recipe(side, None, peer, False, shape, dtype, shown)
                if side == "recv" and out is None:
                    buffer, result = request.output(recipe, x, buffer, None)
                calls.append(request.call(recipe, buffer, buffer if side == "recv" else None))
            if len(calls) == 2 and sent is not None and out is not None and overlap(sent, model):
                calls[0].snapshot = True
                if request.capturing:
                    request.refuse_uncapturable(calls[0])
            if current.calls is not None:
                _group.submit(*calls)
                return result
        _group.submit(*calls)
        scalar = out is None and result is not None and isinstance(x, buffers.SCALARS)
        return result[()] if scalar else result

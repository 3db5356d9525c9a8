"""InferenceSession."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Self, Unpack

import numpy as np

from safeort._api import background, environment
from safeort._api.environment import Environment
from safeort._api.handle import shadowable
from safeort._api.keywords import LOAD_KEYWORDS, SESSION_KEYWORDS, revise
from safeort._api.onnxruntime import swapping
from safeort._api.onnxruntime.ortvalue import checked_shape
from safeort._api.onnxruntime.raw_methods import OnnxRuntimeMethods
from safeort._api.onnxruntime.runnable import Borrow, ModelRef, model_ref
from safeort._api.onnxruntime.typed_keywords import (
    LoadSettings,
    OnnxRuntimeKeywords,
    Providers,
    SwapArguments,
)
from safeort._api.options import SessionOptions
from safeort._api.pool import WorkerPool
from safeort._base import arguments, forks
from safeort._devices.reports import DeviceReport
from safeort._engine import sharing
from safeort._engine.calls import Invoke
from safeort._engine.events import Event, Stats
from safeort._engine.lease import Lease
from safeort._engine.model import Model
from safeort._engine.slot import Slot
from safeort._model import stored
from safeort._model.files.snapshot import ModelSource
from safeort._model.recipe import Plan, Recipe, Verify
from safeort._model.values import Array

KEYWORDS = ("path_or_bytes", *SESSION_KEYWORDS)


class InferenceSession(OnnxRuntimeMethods):
    """A loaded model, with the arguments and methods of onnxruntime's session.

    Any of its methods can be called from any thread, in any order. It works in `with` and in
    `async with`. You may set attributes of your own on it, even with the names of its properties.

    Args:
        path_or_bytes: A .onnx, .ort or OpenVINO .xml file, or the bytes of one of the first two.
        sess_options: A SessionOptions, which the session copies.
        providers: onnxruntime's provider names, or pairs of a name and its options. Give this or
            `device`, not both.
        provider_options: The options of each of `providers`.
        device: A name such as "cpu", "dml" or "openvino:GPU", or a list in order of preference.
        isolated: Run in a worker process, where a native crash or hang becomes an exception.
            True gives the session workers of its own, and a WorkerPool shares that pool's. "auto"
            runs in-process until a process has died on this machine with this model and device.
        workers: How many worker processes serve an isolated session.
        retries: How many times to repeat a call whose worker crashed.
        timeout: Seconds allowed for each run.
        load_timeout: Seconds allowed for each device's probe, and for each load.
        idle_timeout: Seconds without a run, after which the model is unloaded until the next.
        copy_model: False takes no private copy: you vouch that the files will stay as they are.
        name: What messages, events and reports call the session; by default, its file's stem.
        warmup: A feed that is run before the session serves, and again on each new worker or
            device. It counts as loading, so `timeout` doesn't apply.
        verify: True compares each device's outputs with the CPU's, and leaves a device that is
            wrong. A float sets the tolerance. A function `(got, want)`, given both lists of
            outputs, decides for itself.
        choose: "first" takes the first device that works. "fastest" times those that work, and a
            later one must be a fifth faster to displace an earlier one.
        start_on: A device of the list, which serves until a better one is ready.
        on_progress: Called with "probing", "loading" or "warming", and a device, as each begins.
        env: An Environment whose `close` also closes this session.
        on_event: Called with each Event, on whichever thread it happens.
        **onnxruntime_kwargs: `enable_fallback`, `disabled_optimizers` and `read_config_from_model`.
    """

    _safeort_noun = "InferenceSession"

    def __init__(
        self,
        path_or_bytes: ModelSource,
        sess_options: object = None,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[str, object]] | None = None,
        *,
        device: str | Sequence[str] | None = None,
        isolated: bool | Literal["auto"] | WorkerPool = False,
        workers: int = 1,
        retries: int = 0,
        timeout: float | None = None,
        load_timeout: float | None = None,
        idle_timeout: float | None = None,
        copy_model: bool = True,
        name: str | None = None,
        warmup: Mapping[str, object] | None = None,
        verify: Verify = False,
        choose: Literal["first", "fastest"] = "first",
        start_on: str | None = None,
        on_progress: Callable[[str, str], object] | None = None,
        env: Environment | None = None,
        on_event: Callable[[Event], object] | None = None,
        **onnxruntime_kwargs: Unpack[OnnxRuntimeKeywords],
    ) -> None:
        arguments.reject_unknown("InferenceSession", onnxruntime_kwargs, KEYWORDS)
        arguments.callback("on_event", on_event)
        env = environment.checked(env)
        given = {key: value for key, value in locals().items() if key in LOAD_KEYWORDS}
        plan = revise(Plan(), given | onnxruntime_kwargs)
        cancel = None
        if isinstance(sess_options, SessionOptions):
            cancel = sess_options._safeort_live().switch
        slot = environment.new_slot(env, on_event)
        slot.open(Recipe.capture(path_or_bytes, plan), cancel)
        self._safeort_own(slot)

    def borrow(self) -> ModelRef:
        """Pin the current generation, so that names, metadata and runs agree across a swap."""
        return model_ref(Borrow(self._safeort_live(), self))

    def swap(
        self,
        model: ModelSource | InferenceSession | None = None,
        *,
        warmup: Mapping[str, object] | None = None,
        validate: Callable[[ModelRef], object] | None = None,
        same_signature: bool = False,
        **load_settings: Unpack[LoadSettings],
    ) -> int:
        """Replace the model atomically, and return the new generation.

        The candidate is loaded, run on the `warmup` feed and passed to `validate`, which refuses it
        by raising or returning False. Any failure raises SwapError and changes nothing.
        `load_settings` are the constructor's; those left out stay as they are. `model` may be
        another session, which is then moved from. With no `model`, the present one is loaded again
        under the new settings, such as `device`.
        """
        trial = {"warmup": warmup, "validate": validate, "same_signature": same_signature}
        return swapping.SwapOrder(self._safeort_live(), "swap", trial | load_settings).perform(
            model
        )

    def watch(
        self, path: str | os.PathLike[str] | None = None, **swap_arguments: Unpack[SwapArguments]
    ) -> swapping.Watch:
        """Swap whenever the model's files change and settle, until the result is closed.

        `path` is the present model's by default. The other arguments are those of `swap`, but
        `same_signature` is True unless you say otherwise.
        """
        return swapping.watch(self._safeort_live(), path, swap_arguments)

    @shadowable
    def worker_pids(self) -> tuple[int, ...]:
        """The live workers: none in-process, while idle, or after close."""
        forks.notice()
        return self._safeort_resource.current.model.worker_pids()

    @shadowable
    def name(self) -> str:
        """What messages, events, logs and reports call the session."""
        return self._safeort_resource.current.model.name

    def reset_state(self) -> None:
        """Clear a stateful OpenVINO model's state, to start a new sequence. Others have none."""
        slot = self._safeort_live()
        if slot.read(Lease.placement).stateful:
            slot.perform(Invoke("reset_state"), None)

    def devices(self) -> list[DeviceReport]:
        """How each device in the session's list stands with this model, and why.

        It never waits, and never probes.
        """
        return self._safeort_live().current.model.admission.standings.reports()

    def stats(self) -> Stats:
        """Counts since the session was made. They can still be read after close."""
        return self._safeort_resource.stats()

    def empty(self, shape: int | Sequence[int], dtype: Any = np.float32) -> Array:
        """An uninitialised array that `run` passes without a copy. It is yours to keep."""
        sizes, slot = checked_shape(shape), self._safeort_live()
        return slot.read(lambda held: held.empty(sizes, np.dtype(dtype)))

    # For asyncio and trio.

    async def arun(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, object],
        run_options: object = None,
        *,
        timeout: float | None = None,
    ) -> list[Any]:
        """`run` without blocking the loop. Cancelling the task cancels the run."""
        slot = self._safeort_live()
        return await background.arun(slot, output_names, input_feed, run_options, timeout)

    async def aswap(
        self,
        model: ModelSource | InferenceSession | None = None,
        **swap_arguments: Unpack[SwapArguments],
    ) -> int:
        """`swap` without blocking the loop. Cancelling the task refuses the candidate."""
        request = swapping.SwapOrder(self._safeort_live(), "aswap", swap_arguments)
        try:
            return await background.on_thread(lambda: request.perform(model))
        finally:
            request.cancel()

    async def aclose(self, timeout: float | None = None) -> None:
        """`close` without blocking the loop. It carries on even if the task is cancelled."""
        timeout = arguments.seconds("timeout", timeout, zero=True)
        slot, ending = self._safeort_resource, self._safeort_ending("closed")
        try:
            await background.on_thread(lambda: slot.close(ending, timeout))
        finally:
            if isinstance(slot, Slot):  # a cancelled task may get here before the thread starts
                slot.refuse(ending)

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    # A session is copied and pickled as its recipe.

    def _safeort_attributes(self) -> dict[str, object]:
        return {k: v for k, v in vars(self).items() if not k.startswith("_safeort_")}

    def __copy__(self) -> Self:
        slot = Slot(None)
        slot.open(self._safeort_resource.read(Lease.recipe))
        twin = self._safeort_blank()._safeort_own(slot)
        vars(twin).update(self._safeort_attributes())
        return twin

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        if type(self).__getstate__ is not InferenceSession.__getstate__:  # a subclass knows better
            twin = memo[id(self)] = self._safeort_blank()
            twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
            return twin
        twin = memo[id(self)] = self.__copy__()
        vars(twin).update(copy.deepcopy(self._safeort_attributes(), memo))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        def state(held: Lease) -> dict[str, object] | None:
            if (recipe := held.recipe()) is None:
                return None
            if held.model.stateful:  # its state lives in one worker, even of a larger pool
                recipe = recipe._replace(plan=recipe.plan._replace(workers=1))
            return {
                "version": stored.VERSION,
                "token": held.model.token,
                "recipe": stored.dump_recipe(recipe),
                "attributes": self._safeort_attributes(),
            }

        return self._safeort_resource.read(state)

    def __setstate__(self, state: dict[str, Any]) -> None:
        state, slot = stored.check(state), Slot(None)

        def recipe() -> Recipe:
            return stored.load_recipe(state["recipe"])

        if state["token"] is None:
            slot.current = slot.hold(1, Model(recipe(), token=None))
        else:
            slot.current = sharing.adopt(state["token"], recipe, lambda m: slot.hold(1, m))
        self._safeort_own(slot, quiet=True)  # task queues unpickle copies and never close them
        vars(self).update(state["attributes"])

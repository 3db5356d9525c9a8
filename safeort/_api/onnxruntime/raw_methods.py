"""The methods that a session has because onnxruntime's does, besides those of `Runnable`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from safeort._api import background
from safeort._api.handle import shadowable
from safeort._api.keywords import control_for
from safeort._api.onnxruntime import allocation, swapping
from safeort._api.onnxruntime.binding import IOBinding
from safeort._api.onnxruntime.ortvalue import OrtValue
from safeort._api.onnxruntime.runnable import Runnable
from safeort._api.options import SessionOptions
from safeort._base import vendors
from safeort._base.raw_errors import also
from safeort._engine.calls import Invoke, Run
from safeort._engine.lease import Lease
from safeort._engine.slot import Slot
from safeort._model.recipe import SETUP_CALLS
from safeort._model.settings import carried_by
from safeort._model.signature import NodeArg
from safeort._runtimes.feeds import Feeds
from safeort.errors import InvalidInputError, UnsupportedError


class OnnxRuntimeMethods(Runnable[Slot]):
    def _safeort_allow_fallback(self, allowed: bool) -> None:
        model = self._safeort_live().current.model
        model.replan(model.plan._replace(enable_fallback=allowed))

    def _safeort_call(self, method: str, *given: object) -> Any:
        slot = self._safeort_live()
        model = slot.current.model
        result = slot.perform(Invoke(method, given), None)
        if method in SETUP_CALLS:
            model.replan(model.plan.after_call(method, given))
        return result

    # Other ways to run.

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, object],
        callback: Callable[[list[Any], Any, str], object],
        user_data: object,
        run_options: object = None,
    ) -> None:
        """Run on another thread, then call `callback(results, user_data, error_message)` there."""
        slot = self._safeort_live()
        background.run_async(slot, output_names, input_feed, callback, user_data, run_options)

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, object],
        run_options: object = None,
    ) -> list[OrtValue]:
        """Like `run`, but the inputs and the results are OrtValues."""
        slot = self._safeort_live()
        held = slot.borrow(queued=True)  # so that the names and the run are of one model
        try:
            names = Feeds(slot.read(lambda _: held.signature())).check_output_names(output_names)
            control = control_for(run_options, None, held.model.timeout)
            results = held.perform(Run.into(dict.fromkeys(names), input_dict_ort_values), control)
        finally:
            try:
                slot.release(held, wait=False)
            except BaseException:  # an interrupt must not leave a hold, which a close waits for
                slot.release(held, wait=False)
                raise
        by_name = dict(zip(dict.fromkeys(names), results, strict=True))
        return [OrtValue._safeort_of(by_name[name]) for name in names]

    def io_binding(self) -> IOBinding:
        """Make an IOBinding for the current model. It goes stale when that model is swapped."""
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: object = None) -> None:
        """Run on the binding's inputs, and leave the results in its outputs."""
        slot = self._safeort_live()
        if not isinstance(iobinding, IOBinding) or iobinding._safeort_live().slot is not slot:
            message = "An IOBinding must be used with the session whose io_binding() made it."
            raise also(InvalidInputError, message, "ValueError")
        iobinding._safeort_live().run(run_options)

    def run_with_ortvaluevector(
        self,
        run_options: object,
        feed_names: Sequence[str],
        feeds: Any,
        fetch_names: Sequence[str],
        fetches: Any,
        fetch_devices: Any,
    ) -> None:
        """Fill the OrtValueVector `fetches`. CPU tensors only; use a binding for devices."""
        if any(device.device_type() != device.cpu() for device in fetch_devices):
            raise UnsupportedError("Outputs on a device need run_with_iobinding().")
        feed = {name: OrtValue(feeds[index]) for index, name in enumerate(feed_names)}
        for result in self.run_with_ort_values(fetch_names, feed, run_options):
            # The vector holds no Python object, so its values must own their memory.
            owned = vendors.onnxruntime_wrappers().OrtValue.ortvalue_from_shape_and_type(
                result.shape(), result.element_type()
            )
            owned.update_inplace(result.numpy())
            fetches.push_back(owned._get_c_value())

    # Providers.

    def get_providers(self) -> list[str]:
        """The full names of the providers in use, in order of preference."""
        return list(self._safeort_resource.read(Lease.placement).providers)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        """The options of each provider in use, by its full name."""
        providers = self._safeort_resource.read(Lease.placement).providers
        return {name: dict(options) for name, options in providers.items()}

    def set_providers(self, providers: object = None, provider_options: object = None) -> None:
        """Swap to the same model on other providers. If that fails, nothing changes."""
        settings = {"providers": providers, "provider_options": provider_options}
        swapping.reload(self._safeort_live(), settings)

    def disable_fallback(self) -> None:
        """Stay on the present device, whatever happens to it."""
        self._safeort_allow_fallback(False)

    def enable_fallback(self) -> None:
        """Undo `disable_fallback`, so that the session may move on from a device that fails."""
        self._safeort_allow_fallback(True)

    def set_ep_dynamic_options(self, options: Mapping[str, str]) -> None:
        """Change provider options on the loaded model. A replacement worker gets them too."""
        self._safeort_call("set_ep_dynamic_options", dict(options))

    def get_tuning_results(self) -> list[Any]:
        """What the providers have learned about their fastest kernels."""
        return list(self._safeort_call("get_tuning_results"))

    def set_tuning_results(self, results: object, *, error_on_invalid: bool = False) -> None:
        """Give the providers results that `get_tuning_results` returned earlier."""
        self._safeort_call("set_tuning_results", results, error_on_invalid)

    def release_captured_graph(self, graph_annotation_id: int = 0) -> None:
        """Free the GPU graph that was captured under this id."""
        self._safeort_call("release_captured_graph", graph_annotation_id)

    def create_ortvalue_from_shape_and_type(
        self,
        shape: Sequence[int],
        element_type: object,
        device_type: str,
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> OrtValue:
        """Make a tensor with this session's allocator for that device."""
        slot = self._safeort_live()
        given = shape, element_type, device_type, device_id, vendor_id
        if allocation.does_without(slot, device_type):
            return OrtValue.ortvalue_from_shape_and_type(*given)
        return OrtValue._safeort_of(
            self._safeort_call("create_ortvalue_from_shape_and_type", *given)
        )

    # Descriptions. Each is a copy, with the attributes of onnxruntime's object.

    def get_overridable_initializers(self) -> list[NodeArg]:
        """Describe the weights that a feed may replace."""
        return [NodeArg(*port) for port in self._safeort_signature().overridable]

    def _safeort_blank_options(self) -> SessionOptions:
        return SessionOptions.__new__(SessionOptions)

    def get_session_options(self) -> SessionOptions:
        """A copy of the options that the model was loaded with. It needs no closing."""
        plan = self._safeort_live().current.model.plan
        carried = plan.options_from_model and carried_by(self._safeort_signature().metadata)
        return self._safeort_blank_options()._safeort_fill(carried or plan.options, quiet=True)

    def get_input_memory_infos(self) -> list[Any]:
        """For each input, a description of the memory that the model wants it in."""
        return [SimpleNamespace(**info) for info in self._safeort_call("get_input_memory_infos")]

    def get_output_memory_infos(self) -> list[Any]:
        """For each output, a description of the memory that the model puts it in."""
        return [SimpleNamespace(**info) for info in self._safeort_call("get_output_memory_infos")]

    def get_input_epdevices(self) -> list[Any]:
        """For each input, a description of the device that takes it, or None."""
        return [d and SimpleNamespace(**d) for d in self._safeort_call("get_input_epdevices")]

    def get_provider_graph_assignment_info(self) -> list[Any]:
        """Which provider took which nodes.

        The config entry `session.record_ep_graph_assignment_info` must have been set to "1".
        """
        return [
            SimpleNamespace(
                ep_name=subgraph["ep_name"],
                get_nodes=[SimpleNamespace(**node) for node in subgraph["nodes"]].copy,
            )
            for subgraph in self._safeort_call("get_provider_graph_assignment_info")
        ]

    def end_profiling(self) -> str:
        """Write the profile and return its path. With several workers, it is one worker's."""
        return str(self._safeort_call("end_profiling"))

    def get_profiling_start_time_ns(self) -> int:
        """When profiling began, in nanoseconds on onnxruntime's clock."""
        return int(self._safeort_call("get_profiling_start_time_ns"))

    # Private attributes of onnxruntime's session that packages read all the same.

    @shadowable
    def _model_path(self) -> str | None:
        return self._safeort_resource.read(Lease.recipe).snapshot.path

    @shadowable
    def _model_bytes(self) -> bytes | None:
        snapshot = self._safeort_resource.read(Lease.recipe).snapshot
        return None if snapshot.path else snapshot.model.read()

    _providers = shadowable(get_providers)
    _provider_options = shadowable(get_provider_options)
    _sess_options = shadowable(get_session_options)
    _inputs_meta = shadowable(Runnable.get_inputs)
    _outputs_meta = shadowable(Runnable.get_outputs)
    _model_meta = shadowable(Runnable.get_modelmeta)

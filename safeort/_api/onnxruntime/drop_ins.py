"""The classes that `install()` puts in onnxruntime's place. Importing this imports onnxruntime.

None of them warns when it is dropped, since the code that uses them knows nothing of `close`.
"""

from __future__ import annotations

import abc
import contextlib
import copyreg
from typing import Any, ClassVar, Self, SupportsIndex

from safeort._api import options
from safeort._api.onnxruntime import binding, ortvalue, session
from safeort._base import arguments, callers, vendors
from safeort._model import signature
from safeort._model.files.snapshot import ModelSource
from safeort._runtimes.onnxruntime import native_options

_RawSessionOptions: Any = vendors.onnxruntime_core().SessionOptions
_RawRunOptions: Any = vendors.onnxruntime_core().RunOptions
_RAW = vendors.onnxruntime_wrappers()


class _DropIn(abc.ABCMeta):
    """Lets `isinstance(x, onnxruntime.InferenceSession)` go on accepting what it used to, and
    safeort's own sessions too. It is an ABCMeta so that subclasses can mix in an ABC."""

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(
            instance, vars(cls).get("_safeort_also", ())
        ) or super().__instancecheck__(instance)


class InferenceSession(session.InferenceSession, metaclass=_DropIn):
    _safeort_also = (session.InferenceSession, _RAW.InferenceSession)
    _safeort_quiet = True
    _safeort_defaults: ClassVar[dict[str, Any]] = {}

    def __init__(
        self,
        path_or_bytes: ModelSource,
        sess_options: object = None,
        providers: object = None,
        provider_options: object = None,
        **keywords: Any,
    ) -> None:
        # Somebody else's package may rely on onnxruntime ignoring these.
        foreign = [name for name in keywords if name not in session.KEYWORDS]
        foreign += ["device"] * (providers is not None and "device" in keywords)
        for name in foreign:
            if arguments.nearest(name, session.KEYWORDS) != "isolated":
                del keywords[name]
                callers.warn(f"InferenceSession() ignores {name}=, as onnxruntime's does.")
        defaults = dict(InferenceSession._safeort_defaults)
        if "device" in defaults and "device" not in keywords:
            providers = provider_options = None
        given = {
            "sess_options": sess_options,
            "providers": providers,
            "provider_options": provider_options,
        }
        if providers is not None or "device" in keywords:
            defaults.pop("providers", None)
            defaults.pop("provider_options", None)
        defaults.update((name, value) for name, value in given.items() if value is not None)
        super().__init__(path_or_bytes, **defaults | keywords)

    def _safeort_blank_options(self) -> options.SessionOptions:
        return SessionOptions()

    def set_providers(self, providers: object = None, provider_options: object = None) -> None:
        if "device" not in InferenceSession._safeort_defaults:  # which overrides a package's choice
            super().set_providers(providers, provider_options)
        self._safeort_live()

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        if type(self) is not InferenceSession:
            return super().__reduce_ex__(protocol)
        return _as_plain(session.InferenceSession, self)


class OrtValue(ortvalue.OrtValue, metaclass=_DropIn):
    _safeort_also = (ortvalue.OrtValue, _RAW.OrtValue)


class NodeArg(signature.NodeArg, metaclass=_DropIn):
    _safeort_also = (signature.NodeArg, vendors.onnxruntime_core().NodeArg)


class ModelMetadata(signature.ModelMetadata, metaclass=_DropIn):
    _safeort_also = (signature.ModelMetadata, vendors.onnxruntime_core().ModelMetadata)


class IOBinding(binding.IOBinding, metaclass=_DropIn):
    _safeort_also = (binding.IOBinding, _RAW.IOBinding)
    _safeort_quiet = True

    def __new__(cls, session: object = None) -> Any:
        if isinstance(session, _RAW.InferenceSession):
            return _RAW.IOBinding(session)
        return super().__new__(cls)


class _Mirrored(options._Options):
    """Options that really are onnxruntime's as well, so that raw sessions and ModelCompiler take
    them. Every change is made to both halves."""

    _safeort_quiet = True
    _safeort_native: ClassVar[Any]
    _safeort_plain: ClassVar[type]
    _safeort_keep: list[object] = []  # noqa: RUF012 - replaced in __init__

    def __init__(self) -> None:
        self._safeort_native.__init__(self)
        self._safeort_keep = []
        super().__init__()

    def _safeort_blank(self) -> Self:
        blank = type(self).__new__(type(self))
        _Mirrored.__init__(blank)
        return blank

    def move(self) -> Self:
        heir = self.__copy__()
        heir._safeort_live().switch = self._safeort_disown().switch
        return heir

    def _safeort_set(self, name: str, value: object) -> None:
        super()._safeort_set(name, value)
        attribute = getattr(self._safeort_native, name)
        attribute.fset(self, type(attribute.fget(self))(value))

    def _safeort_enter(self, key: str, value: str) -> None:
        super()._safeort_enter(key, value)
        raw = self._safeort_native
        with contextlib.suppress(RuntimeError):  # our own load reports a bad entry
            (getattr(raw, "add_run_config_entry", None) or raw.add_session_config_entry)(
                self, key, value
            )

    def _safeort_call(self, method: str, *given: object) -> None:
        super()._safeort_call(method, *given)
        # Adding a provider natively would load its driver here, before any probe. Likewise an
        # isolated session's custom-op library has no business in this process.
        risky = method == "add_provider" or (
            method == "register_custom_ops_library"
            and InferenceSession._safeort_defaults.get("isolated")
        )
        if not risky:
            native_options.replay(self, method, given, self._safeort_keep)

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        return _as_plain(self._safeort_plain, self)


class SessionOptions(_Mirrored, options.SessionOptions, _RawSessionOptions):  # type: ignore[misc]
    _safeort_native = _RawSessionOptions
    _safeort_plain = options.SessionOptions


class RunOptions(_Mirrored, options.RunOptions, _RawRunOptions):  # type: ignore[misc]
    _safeort_native = _RawRunOptions
    _safeort_plain = options.RunOptions

    def _safeort_terminate(self, on: bool) -> None:
        super()._safeort_terminate(on)
        self._safeort_native.terminate.fset(self, on)


def _as_plain(cls: type, instance: object) -> tuple[object, ...]:
    """Pickle as the public class, so that the pickle opens where install() was never called."""
    return copyreg._reconstructor, (cls, object, None), instance.__getstate__()  # type: ignore[attr-defined]

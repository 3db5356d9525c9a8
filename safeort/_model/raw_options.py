"""Reading onnxruntime's own options objects, as far as they can be read."""

from typing import Any, Literal

from safeort._model.settings import RUN_DEFAULTS, SESSION_DEFAULTS, WEIGHTS_FOLDER, Settings

# A raw options object can't list its entries, but it does answer for a key.
_WELL_KNOWN = {
    "SessionOptions": (
        WEIGHTS_FOLDER, "session.disable_prepacking", "session.use_env_allocators",
        "session.load_model_format", "session.save_model_format", "session.set_denormal_as_zero",
        "session.disable_quant_qdq", "session.disable_cpu_ep_fallback",
        "session.intra_op.allow_spinning", "session.inter_op.allow_spinning",
        "session.intra_op_thread_affinities", "session.dynamic_block_base",
        "session.force_spinning_stop", "session.strict_shape_type_inference",
        "session.use_device_allocator_for_initializers", "session.x64quantprecision",
        "optimization.enable_gelu_approximation", "optimization.disable_specified_optimizers",
        "ep.context_enable", "ep.context_file_path", "ep.context_embed_mode",
        "ep.share_ep_contexts", "ep.stop_share_ep_contexts",
        "session.use_ort_model_bytes_directly", "session.use_ort_model_bytes_for_initializers",
    ),
    "RunOptions": (
        "memory.enable_memory_arena_shrinkage", "disable_synchronize_execution_providers",
        "gpu_graph_id",
    ),
}  # fmt: skip


def read_raw(options: Any, kind: Literal["SessionOptions", "RunOptions"]) -> Settings:
    defaults = RUN_DEFAULTS if kind == "RunOptions" else SESSION_DEFAULTS
    values = {name: getattr(options, name) for name in defaults}
    values |= {n: int(v) for n, v in values.items() if hasattr(type(v), "__members__")}
    get = options.get_run_config_entry if kind == "RunOptions" else options.get_session_config_entry
    entries = {}
    for key in _WELL_KNOWN[kind]:
        try:
            entries[key] = get(key)
        except RuntimeError:
            continue
    return Settings(values, entries, raw=options)

"""The private copy of a model is invisible: whatever raw loads, safeort loads in the same way."""

import copy
import json
import os
import pickle
import re
import threading
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import onnxruntime
import psutil
import pytest

import safeort
from safeort import ModelLoadError
from safeort._model.files import staging
from safeort._model.files.blob import Blob
from safeort._model.files.snapshot import Snapshot, capture
from safeort._model.recipe import Plan, Recipe
from safeort._model.settings import WEIGHTS_FOLDER

from support import TESTS, kill, linux_only, posix_only, script, until
from support.layouts import HOLDERS, LAYOUTS, UNCOPIED, ZEROS, pointing_at, weights, write
from support.models import (
    FEED,
    WEIGHTED_FEED,
    add,
    proto,
    save_external,
    save_ir,
    weighted,
)

LARGE = 1_100_000  # floats: enough for a copy to be a file


@pytest.fixture(autouse=True)
def _folders(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir(), (tmp_path / "temp").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temp"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "temp"))


def options(library=safeort, entries=(), **values):
    made = library.SessionOptions()
    if library is safeort:
        with made:
            made = pickle.loads(pickle.dumps(made))  # such a copy needs no closing
    for entry in dict(entries).items():
        made.add_session_config_entry(*entry)
    for name, value in values.items():
        setattr(made, name, value)
    return made


def first(session, feed=ZEROS):
    return session.run(None, feed)[0][0]


def reload(session):
    session.set_providers(["CPUExecutionProvider"])
    return session


def spoil(folder="."):
    for path in Path(folder).rglob("*"):
        if path.is_file():
            path.write_bytes(bytes(path.stat().st_size))


def restart(session):
    (pid,) = session.worker_pids
    kill(pid)
    until(lambda: pid not in session.worker_pids)


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_of_weights_loads_as_on_raw(make, name, tmp_path):
    # Inside a subgraph, onnxruntime takes neither a symlink nor a way out of the folder.
    for holder in HOLDERS[: 2 if name in ("up and down", "hub cache") else None]:
        os.mkdir(tmp_path / holder), os.chdir(tmp_path / holder)
        path = LAYOUTS[name](lambda at: pointing_at(at, holder), weights(2), weights(9))  # noqa: B023
        assert first(onnxruntime.InferenceSession(path)) == 2
        sessions = [make(path), make(path, options(onnxruntime))]
        os.chdir(tmp_path)
        if name not in UNCOPIED:
            spoil(holder)
        assert [(first(each), first(reload(each))) for each in sessions] == [(2, 2)] * 2


def test_openvino_too_loads_every_layout_that_it_does_raw(make, tmp_path):
    core = pytest.importorskip("openvino").Core()
    for name, layout in LAYOUTS.items():
        os.mkdir(tmp_path / name), os.chdir(tmp_path / name)
        path = layout(pointing_at, weights(2), weights(9))
        try:
            expected = core.compile_model(path, "CPU")(ZEROS)[0][0]
        except RuntimeError:
            assert name not in ("beside", "subfolder")
            continue
        assert first(make(path, device="openvino:CPU")) == expected, name


@pytest.mark.parametrize("holder", HOLDERS)
def test_bytes_find_their_weights_and_keep_them(make, device, holder):
    write("f/w.bin", weights(2, offset=128)), write("w.bin", weights(3, offset=128))
    model = pointing_at("w.bin", holder, offset=128)
    sessions = [
        make(model, options(library, entries), device=device)
        for entries in ({WEIGHTS_FOLDER: "f"}, {})
        for library in (safeort, onnxruntime)
    ]
    if holder != "subgraph":  # whose weights onnxruntime 1.24 may have to read in place
        spoil()
    assert [first(session) for session in sessions] == [2, 2, 3, 3]


def test_bytes_never_take_their_weights_from_a_new_working_folder(make):
    write("w.bin", weights(2)), write("new/w.bin", weights(9))
    model = pointing_at("w.bin")
    ours, raw = (make(model, options(each), copy_model=False) for each in (safeort, onnxruntime))
    os.chdir("new")
    assert first(reload(ours)) == 2
    with pytest.raises(ModelLoadError, match="no longer the working folder"):
        copy.copy(raw)


def test_the_folder_entry_means_what_it_does_to_this_onnxruntime(make):
    write("f/w.bin", weights(2)), write("d/w.bin", weights(3))
    path, entries = write("d/m.onnx", pointing_at("w.bin")), {WEIGHTS_FOLDER: "f"}
    raw = onnxruntime.InferenceSession(path, options(onnxruntime, entries))
    assert first(make(path, options(safeort, entries))) == first(raw)


def test_a_missing_file_is_not_made_up_for_from_the_working_folder(make, device):
    write("w.bin", weights(9))
    with pytest.raises(ModelLoadError, match="missing"):
        make(write("d/m.onnx", pointing_at("w.bin")), options(onnxruntime), device=device)


@linux_only
def test_bytes_never_reach_the_disk(load, monkeypatch):
    secret = weighted(2, LARGE)
    secret.graph.initializer.append(onnx.load_from_string(pointing_at("w")).graph.initializer[0])
    secret.graph.initializer[1].name = "spare"
    write("w", weights(1))
    # With no room for a file, an attempt to write one would fall back unseen; so watch for it.
    staged, real = [], Blob.write
    monkeypatch.setattr(Blob, "write", lambda *a: (staged.append(a[2][1]), real(*a)))
    session = pickle.loads(pickle.dumps(load(secret.SerializeToString())))
    with session:
        assert first(session, WEIGHTED_FEED) == 2
        for pid in (os.getpid(), *session.worker_pids):
            held = [file.path for file in psutil.Process(pid).open_files()]
            held += [mapping.path for mapping in psutil.Process(pid).memory_maps()]
            assert not [path for path in held if path.startswith(os.environ["TMPDIR"])]
    assert all(size < LARGE for size in staged)


@pytest.mark.parametrize("library", [safeort, onnxruntime])
def test_the_ort_format_never_serves_freed_bytes(make, library):
    level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    saving = options(onnxruntime, optimized_model_filepath="m.ort", graph_optimization_level=level)
    onnxruntime.InferenceSession(weighted(5, 50_000).SerializeToString(), saving)
    script(
        """
        import pathlib
        options = __import__(library).SessionOptions()
        options.add_session_config_entry("session.use_ort_model_bytes_directly", "1")
        options.add_session_config_entry("session.use_ort_model_bytes_for_initializers", "1")
        for source in ("m.ort", pathlib.Path("m.ort").read_bytes()):
            with safeort.InferenceSession(source, options) as session:
                litter = [np.full(50_000, 777, "f") for _ in range(64)]
                assert session.run(None, WEIGHTED_FEED)[0][0] == 5
        """,
        library=library.__name__,
    )


def test_an_optimized_model_is_the_one_that_raw_writes(make, isolated):
    save_external(Path("m.onnx"), 2)
    for library, load, keywords in (
        (onnxruntime, onnxruntime.InferenceSession, {}),
        (safeort, make, {"isolated": isolated}),
    ):
        saving = options(library, optimized_model_filepath=f"{library.__name__}.onnx")
        saving.graph_optimization_level = library.GraphOptimizationLevel.ORT_ENABLE_BASIC
        load("m.onnx", saving, **keywords)
    assert Path("safeort.onnx").read_bytes() == Path("onnxruntime.onnx").read_bytes()
    assert os.path.getsize("safeort.onnx") < 1024


def test_relative_paths_in_options_outlast_a_change_of_folder(make):
    session = make(add(1), options(enable_profiling=True, profile_file_prefix="p"))
    os.mkdir("elsewhere"), os.chdir("elsewhere")
    assert Path(reload(session).end_profiling()).parent.samefile("..")
    assert session.get_session_options().profile_file_prefix == "p"


def test_relative_paths_mean_the_same_to_a_worker_that_started_elsewhere(make):
    with safeort.WorkerPool() as pool:
        session = make(add(1), isolated=pool)
        os.mkdir("elsewhere"), os.chdir("elsewhere")
        session.swap(sess_options=options(optimized_model_filepath="out.onnx"))
        assert os.path.exists("out.onnx")
        write("w.bin", weights(2))
        for source in (pointing_at("w.bin"), write("m.onnx", pointing_at("w.bin"))):
            assert first(make(source, isolated=pool, copy_model=False)) == 2


IR_STYLES = {
    "sorted attributes": lambda xml: re.sub(rb'(shape="[^"]*") (offset="\d+")', rb"\2 \1", xml),
    "single quotes": lambda xml: xml.replace(b'"', b"'"),
    "a long comment": lambda xml: xml.replace(b"<net ", b"<!--" + b"caf\xe9 " * 500 + b"--><net "),
    "a blank first line": lambda xml: b"\n" + xml,
    "a byte order mark": lambda xml: b"\xef\xbb\xbf" + xml,
    "UTF-16": lambda xml: xml.decode().encode("utf-16"),
}


def test_ir_loads_however_its_xml_is_written(make):
    openvino = pytest.importorskip("openvino")
    content = save_ir(Path("m.xml"), 2).read_bytes()
    for name, style in IR_STYLES.items():
        write(f"{name}.bin", content + b"padding")
        path = write(f"{name}.xml", style(Path("m.xml").read_bytes()))
        try:
            openvino.Core().read_model(path)
        except RuntimeError:
            assert name == "UTF-16"
            continue
        assert first(make(path), WEIGHTED_FEED) == 2


def test_ir_in_memory_is_a_snapshot_too(make):
    pytest.importorskip("openvino")
    content = save_ir(Path("m.xml"), 2, LARGE).read_bytes()
    recipe = Recipe(Snapshot.of_ir(Path("m.xml").read_bytes(), content), Plan())
    with mock.patch.object(Recipe, "capture", return_value=recipe):
        session = make(b"")
    with pickle.loads(pickle.dumps(session)) as twin:
        assert first(session, WEIGHTED_FEED) == first(twin, WEIGHTED_FEED) == 2


def test_files_that_only_look_wrong_are_loaded(make):
    odd = proto("g (float[N] x) => (float[N] y) {y = Neg(x)}")
    odd.producer_name, odd.doc_string = "ORTModelExporter", "cafQ"
    odd.metadata_props.add(key="place", value="cafQ")
    odd.graph.output[0].type.tensor_type.shape.dim[0].dim_param = "cafQ"
    session = make(write("odd.onnx", odd.SerializeToString().replace(b"cafQ", b"caf\xe9")))
    assert session.run(None, FEED)[0][1] == -1
    assert session.get_modelmeta().description == "caf\ufffd"

    page = b"<html>".ljust(len(weights(0)))
    write("w.bin", page)
    assert first(make(write("m.onnx", pointing_at("w.bin")))) == np.frombuffer(page, "f")[0]
    grouped = add(1) + b"\xfb\x07\xfc\x07"  # an unknown field, of a kind that we don't parse
    assert first(make(grouped), FEED) == first(make(write("g.onnx", grouped)), FEED) == 1


@posix_only
def test_a_pipe_is_read_once_and_never_waited_on_for_long(make):
    os.mkfifo("pipe")
    threading.Thread(target=write, args=("pipe", add(1)), daemon=True).start()
    assert first(reload(make("pipe")), FEED) == 1
    with pytest.raises(ModelLoadError, match="not a regular file"):
        make("pipe")


@pytest.mark.parametrize(
    "start", [b"", b"\x08\x09\x3a\xff\xff\xff\xff\x07", b"x" * 500_000], ids=len
)
def test_a_huge_file_that_is_no_model_is_not_copied(make, start):
    with open("junk.onnx", "wb") as file:
        file.write(start), file.truncate(1 << 25)
    with mock.patch.object(Blob, "join") as join, pytest.raises(ModelLoadError, match="junk"):
        make("junk.onnx")
    assert not join.called


def test_a_failed_load_has_raws_class_and_words(make):
    no_opset = proto("g (float[N] x) => (float[N] y) {y = Neg(x)}")
    del no_opset.opset_import[:]
    unknown = weighted(1, LARGE)
    unknown.graph.node[0].op_type = "Frobnicate"
    contents = [b"", b"junk", no_opset.SerializeToString(), unknown.SerializeToString()]
    paths = [write(f"{index}.onnx", content) for index, content in enumerate(contents)]
    for source in [*contents, *paths, "missing.onnx", "."]:
        with pytest.raises(Exception) as raw:  # noqa: B017, RUF100
            onnxruntime.InferenceSession(source)
        with pytest.raises(raw.type) as ours:
            make(source)
        assert isinstance(ours.value, ModelLoadError)
        assert str(raw.value) in str(ours.value) or (os.name == "nt" and source == ".")


def test_without_a_copy_nothing_is_written_and_a_change_is_noticed(make, device):
    data = save_external(Path("m.onnx"), 2, LARGE)
    with mock.patch.object(Blob, "join") as join:
        session = make("m.onnx", device=device, isolated=True, copy_model=False, retries=1)
    assert not join.called and session.get_inputs()[0].shape == ["N"]
    pickled = pickle.dumps(session)
    os.chdir("..")
    restart(session)
    assert first(session, WEIGHTED_FEED) == 2
    restart(session)
    os.chdir("work")
    data.write_bytes(np.full(LARGE, 3, "f").tobytes())
    with pytest.raises(ModelLoadError, match=r"m\.onnx\.data.* has changed.*copy_model=False"):
        first(session, WEIGHTED_FEED)
    session.swap("m.onnx")
    with pickle.loads(pickled) as old:
        assert (first(session, WEIGHTED_FEED), first(old, WEIGHTED_FEED)) == (3, 2)


def test_without_a_copy_in_process(make):
    session = make(write("m.onnx", add(1)), copy_model=False)
    write("m.onnx", add(22))
    assert first(session, FEED) == 1
    with pytest.raises(ModelLoadError, match="has changed"):
        copy.copy(session)


def test_a_damaged_openvino_cache_is_compiled_again(make):
    pytest.importorskip("openvino")
    cached = options(entries={"openvino.CACHE_DIR": "cache"})

    def result(k):
        with make(
            weighted(k, 50_000).SerializeToString(), cached, device="openvino:CPU"
        ) as session:
            return first(session, WEIGHTED_FEED | {"i": np.array([25_000], np.int64)})

    assert result(2) == 2
    (entry,) = Path("cache").rglob("*.blob")
    written = entry.stat().st_mtime_ns
    assert (result(2), result(3), entry.stat().st_mtime_ns) == (2, 3, written)
    entry.chmod(0o600)
    with entry.open("r+b") as file:
        file.seek(50_000), file.write(bytes(100_000))
    assert result(2) == 2
    entry.with_suffix(".seal").write_bytes(b"\xff")
    assert result(2) == 2 and json.loads(entry.with_suffix(".seal").read_text())["version"] == 1


def test_staged_paths_follow_the_content():
    def staged(k):
        return staging.stage(capture(write("m.onnx", add(k))), identified=True)

    (stage, path), (beside, other), (different, third) = staged(1), staged(1), staged(2)
    assert len({path, other, third}) == 3 and os.path.basename(path) == "m.onnx"
    with mock.patch("os.getpid", return_value=os.getpid() + 1):  # as in any forked child
        stage.remove()
    assert Path(path).read_bytes() == add(1)
    stage.remove(), beside.remove(), different.remove()
    assert staged(1)[1] == path
    stage.remove()  # which is no longer its to remove
    assert os.path.exists(path)
    staging.sweep(os.getpid())
    assert not [name for name in os.listdir(os.environ["TMPDIR"]) if "safeort" in name]


def test_what_version_2_stored_still_opens():
    with pickle.loads((TESTS / "data/pickles-v2.bin").read_bytes()) as session:
        assert first(session) == 2


def test_the_options_that_a_model_carries_are_shown(make, monkeypatch):
    carrier = onnx.load_from_string(pointing_at("w.bin"))
    given = {"intra_op_num_threads": 3, "graph_optimization_level": 2}
    carrier.metadata_props.add(key="ort_config", value=json.dumps({"session_options": given}))
    write("d/w.bin", weights(2))
    path = write("d/m.onnx", carrier.SerializeToString())
    for setting in "01":
        monkeypatch.setenv("ORT_LOAD_CONFIG_FROM_MODEL", setting)
        raw = onnxruntime.InferenceSession(path, options(onnxruntime, inter_op_num_threads=2))
        session = make(path, options(inter_op_num_threads=2))
        assert first(session) == 2
        for name in (*given, "inter_op_num_threads"):
            shown = getattr(session.get_session_options(), name)
            assert shown == getattr(raw.get_session_options(), name)

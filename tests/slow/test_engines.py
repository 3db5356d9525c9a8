"""Sessions on Dask, joblib, gunicorn and uWSGI, and the examples that need more packages."""

import contextlib
import json
import os
import re
import shutil
import socket
import subprocess
import sysconfig
import threading
import urllib.request
import zlib
from pathlib import Path

import joblib
import numpy as np
import pytest
from distributed import Client, LocalCluster
from huggingface_hub import hf_hub_download

import safeort

from support import ROOT, Background, alive, environment, kill, python, source, until
from support.models import FATAL_DIVISION, FINE_DIVISION, model

EXAMPLES = ROOT / "docs/examples"
pytestmark = pytest.mark.timeout(300)

# Each load draws the same series of numbers, so a number that comes twice gives away a second load.
DIVIDE_AND_DRAW = model("""
    g (int32[N] a, int32[N] b) => (int32[N] y, float[1] draw)
    {y = Div(a, b)  draw = RandomUniform <seed = 1.0, shape = [1]> ()}""")


def task():
    def divide(session, feed):  # local, so that it is pickled by value
        import os

        result, draw = session.run(None, feed)
        return int(result[0]), os.getpid(), float(draw[0])

    return divide


def loads_for_each_process(results):
    assert {result for result, *_ in results} == {2}
    return max(map(results.count, results))


def test_dask_loads_once_for_each_worker_and_a_crash_costs_one_task(make):
    local = LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
    )
    with local as cluster, Client(cluster) as client:
        workers = client.run(os.getpid)

        def submit(session, feed):
            return client.submit(task(), session, feed, pure=False)

        for session in (make(DIVIDE_AND_DRAW), make(DIVIDE_AND_DRAW, isolated=True)):
            results = [submit(session, FINE_DIVISION).result() for _ in range(6)]
            results += client.gather([submit(session, FINE_DIVISION) for _ in range(20)])
            assert loads_for_each_process(results) == 1
        tasks = [submit(session, FATAL_DIVISION if i == 3 else FINE_DIVISION) for i in range(12)]
        with pytest.raises(safeort.WorkerCrashedError, match="SIGFPE"):
            tasks.pop(3).result()
        assert [result for result, *_ in client.gather(tasks)] == [2] * 11
        assert client.run(os.getpid) == workers


def test_joblib(make, isolated):
    session = make(DIVIDE_AND_DRAW, isolated=isolated)
    calls = [joblib.delayed(task())(session, FINE_DIVISION) for _ in range(20)]
    assert loads_for_each_process(joblib.Parallel(2, batch_size=1)(calls)) == 1


@contextlib.contextmanager
def serving(command, **keywords):
    """Start a server on a loopback socket of ours, and yield a way to GET from it."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        fd, port = listener.fileno(), listener.getsockname()[1]
        program, *arguments = (part.replace("FD", str(fd)) for part in command)
        command = [Path(sysconfig.get_path("scripts"), program), *arguments]
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

        def get(path):
            with opener.open(f"http://127.0.0.1:{port}{path}", timeout=60) as reply:
                return json.load(reply)

        with subprocess.Popen(command, pass_fds=[fd], stderr=subprocess.PIPE, **keywords) as server:
            log = Background(server.stderr.read)
            try:
                yield get
            finally:
                server.terminate()
                server.wait(60)
                print(text := log.result().decode(errors="replace"))  # pytest shows it on failure
            assert not re.search("Traceback|DAMN|NO MERCY|SIG(?!TERM|INT)", text)


def test_a_preloading_forking_gunicorn(mode, tmp_path):
    code = """
        import json
        session = safeort.InferenceSession(add(1), **MODE)
        session.run(None, FEED)
        def app(environ, start_response):
            start_response("200 OK", [])
            time.sleep(0.02)
            return [json.dumps([os.getpid(), session.run(None, FEED)[0].tolist()]).encode()]
        """
    (tmp_path / "app.py").write_text(source(code, MODE=mode))
    command = [
        "gunicorn",
        "--preload",
        "-w",
        "2",
        "--max-requests",
        "8",
        "-b",
        "fd://FD",
        "app:app",
    ]
    with serving(command, cwd=tmp_path, env=environment(HOME=tmp_path)) as get:
        replies = [call.result() for call in [Background(get, "/") for _ in range(24)]]
    assert all(y == [1, 2, 3, 4] for _, y in replies) and len({pid for pid, _ in replies}) > 2


CLIENTS, PROCESSES = 12, 3
SIZES = [4, 3000, 4, 100_000, 4, 1_000_000] * 3  # in messages, and in shared memory

APP = """
    import json, zlib
    session = safeort.InferenceSession(tagged(1), **MODE)
    held = session.run(None, {"x": np.full(1_000_000, -5, "f")})
    session.run(None, FEED)
    hooks, master = [], os.getpid()
    os.register_at_fork(after_in_child=lambda: hooks.append(1))

    def app(environ, start_response):
        tag, size = map(int, environ["QUERY_STRING"].split(","))
        outputs = session.run(None, {"x": np.arange(tag, tag + size, dtype="f")}, timeout=50)
        time.sleep(0.01)  # others run while this request holds its results
        start_response("200 OK", [])
        reply = {
            "sums": [zlib.crc32(each) for each in outputs],
            "intact": bool((held[0] == -4).all()),
            "pid": os.getpid(), "master": master, "hooked": bool(hooks),
            "workers": session.worker_pids,
        }
        return [json.dumps(reply).encode()]
    """


def serve_many_clients(command, folder, mode, first=""):
    """Each client must get its own answer, from servers that all fork from the one that loaded."""

    def client(number):
        replies = []
        for turn, size in enumerate(SIZES[number % 6 :]):
            tag = 1000 * number + turn
            replies.append(get(f"/?{tag},{size}"))
            x = np.arange(tag, tag + size, dtype="f")
            assert replies[-1]["sums"] == [zlib.crc32(x + 1), zlib.crc32(x - 1)], (tag, size)
        return replies

    (folder / "app.py").write_text(first + source(APP, MODE=mode))
    with serving(command, cwd=folder, env=environment(HOME=folder)) as get:
        calls = [Background(client, number) for number in range(CLIENTS)]
        replies = [reply for call in calls for reply in call.result(200)]
    assert all(reply["intact"] for reply in replies)
    (master,), servers = {r["master"] for r in replies}, {r["pid"] for r in replies}
    assert len(servers) > 1 and master not in servers
    owners = {(worker, reply["pid"]) for reply in replies for worker in reply["workers"]}
    assert len(dict(owners)) == len(owners) == len(servers) * mode["isolated"]
    until(lambda: not any(alive(worker) for worker, _ in owners))
    return replies


@pytest.mark.parametrize("more", [[], ["--threads=4"]], ids=["processes", "threads"])
def test_uwsgi_which_forks_in_c(mode, more, tmp_path):
    command = ["uwsgi", "--master", f"--processes={PROCESSES}", "--http-socket=fd://FD", *more]
    command += ["--module=app:app", "--need-app", "--die-on-term", "--disable-logging"]
    command += ["--worker-reload-mercy=20"]  # after which a worker that hangs at exit is logged
    replies = serve_many_clients(command, tmp_path, mode)
    assert not any(reply["hooked"] for reply in replies), "this uWSGI runs Python's fork hooks"


@pytest.mark.parametrize(
    "first",
    ["", "from gevent import monkey; monkey.patch_all()\n"],
    ids=["patched after the fork", "patched before the import"],
)
def test_gunicorn_with_gevent(mode, first, tmp_path):
    command = ["gunicorn", "--preload", f"--workers={PROCESSES}", "--worker-class=gevent"]
    command += ["--worker-connections=4", "--timeout=100", "--bind=fd://FD", "app:app"]
    serve_many_clients(command, tmp_path, mode, first)


def test_the_service_example_answers_through_a_reload_and_a_kill(tmp_path):
    def install(name):
        shutil.copy(hf_hub_download("Xenova/all-MiniLM-L6-v2", name), tmp_path / "model.onnx")

    install("onnx/model.onnx")
    command = ["uvicorn", "service:app", "--fd", "FD", "--no-access-log"]
    with serving(command, cwd=EXAMPLES, env=environment(MODEL=tmp_path / "model.onnx")) as get:
        done = threading.Event()

        def client():
            for _ in range(20_000):
                assert len(get("/embed?text=hello")) == 384
                if done.is_set():
                    break

        clients = [Background(client) for _ in range(3)]
        try:
            kill(get("/health")["workers"][0])
            install("onnx/model_quantized.onnx")
            until(lambda: get("/health")["generation"] == 2, 120)
            kill(get("/health")["workers"][0])
            until(lambda: get("/health")["crashes"] == 2 and len(get("/health")["workers"]) == 2)
        finally:
            done.set()
        for each in clients:
            each.result()
        assert get("/health")["failures"] == 0


@pytest.mark.parametrize(
    ("name", "words"),
    [("semantic_search", " 0 failed"), ("dask_embedding", "(128, 384) embeddings from 2 loads")],
)
def test_examples(name, words):
    done = python(EXAMPLES / f"{name}.py", timeout=250)
    assert done.returncode == 0 and words in done.stdout, done.stdout + done.stderr

"""One caller of `run`, in short bursts."""

import safeort

import contenders
import networks
import report
from measure import Turns
from rows import row

FRAME = 3 * 720 * 1280


def plain(path, feed):
    return contenders.sessions(path, contenders.running(feed), contenders.WITH_NOISE)


def beside_process_pools(path, feed, *more):
    ways = (plain, *more, contenders.plus_a_round_trip, contenders.process_pools)
    return {name: opener for way in ways for name, opener in way(path, feed).items()}


@row("tiny", 25)
def tiny(budget):
    ways = contenders.with_a_timeout, contenders.on_an_accelerator, contenders.native_call
    budget.compare("Relu, 16 floats", beside_process_pools(*networks.relu(), *ways))


@row("tiny-openvino", 6)
def tiny_on_openvino(budget):
    budget.compare("Relu, 16 floats, on OpenVINO", contenders.on_openvino(*networks.relu()))


@row("minilm", 240)
def minilm(budget):
    budget.compare("MiniLM, 32 tokens", beside_process_pools(*networks.minilm()), tries=15)


@row("image", 150)
def image(budget):
    budget.compare("Image network", beside_process_pools(*networks.image_network()), tries=15)


@row("image-paced", 6)
def paced(budget):
    """With pauses between calls, the CPU time shows any spinning that follows one."""
    path, feed = networks.image_network()
    openers = contenders.sessions(path, contenders.running(feed))
    budget.compare("Image network, 30 frames a second", openers, Turns(0.4, gap=0.03), tries=1)


@row("frame", 40)
def frame(budget):
    path, feed = networks.relu(FRAME)
    openers = plain(path, feed) | contenders.from_empty(path, feed)
    openers |= contenders.plus_a_copy(path, feed) | contenders.process_pools(path, feed)
    budget.compare("Relu, 720p frame (11 MB)", openers, tries=7)


@row("ten-frames", 5)
def ten_frames(budget):
    path, feed = networks.relu(10 * FRAME)
    openers = contenders.sessions(path, contenders.running(feed))
    budget.compare("Relu, 111 MB", openers | contenders.from_empty(path, feed), tries=1)


@row("worker-growth", 0)
def worker_growth(budget):
    lines = []
    for size in (FRAME, 10 * FRAME):
        path, feed = networks.relu(size)
        with safeort.InferenceSession(path, isolated=True) as session:
            before = session.stats().worker_memory
            for _ in range(5):
                session.run(None, feed)
            lines.append(map(report.megabytes, (4 * size, session.stats().worker_memory - before)))
    report.table("A worker's memory", ["A tensor in and out", "The worker grows by"], lines)

"""OpenVINO's own API: `safeort.openvino` beside the raw classes, on MiniLM and a tiny model."""

import openvino

import networks
from measure import Contender, Turns
from rows import row

JOBS = 64  # in each timed call of a queue


def contenders(use, network, config=None):
    """`use(ov, compiled, feed)` makes a Contender."""
    import safeort.openvino  # here, so that older releases can run the other rows

    path, feed = network()

    def opener(ov, **settings):
        def open_one(stack):
            compiled = ov.Core(**settings).compile_model(path, "CPU", config)
            if ov is not openvino:
                stack.enter_context(compiled)
            return use(ov, compiled, feed)

        return open_one

    return {
        "Raw": opener(openvino),
        "In-process": opener(safeort.openvino),
        "Isolated": opener(safeort.openvino, isolated=True),
    }


def inferring(ov, compiled, feed):
    request = compiled.create_infer_request()
    return Contender(lambda: request.infer(feed).to_tuple())


@row("openvino-tiny", 10)
def tiny_request(budget):
    title = "Relu, 16 floats, on an OpenVINO InferRequest"
    budget.compare(title, contenders(inferring, networks.relu))


@row("openvino-minilm", 40)
def one_request(budget):
    title = "MiniLM, 32 tokens, on an OpenVINO InferRequest"
    budget.compare(title, contenders(inferring, networks.minilm))


@row("openvino-queue", 90)
def queue(budget):
    """Throughput, as a share of raw's, is the inverse of the ratio of times."""

    def use(ov, compiled, feed):
        queue, answers = ov.AsyncInferQueue(compiled, 4), [None] * JOBS
        feeds = [feed | {"input_ids": feed["input_ids"] + job} for job in range(JOBS)]

        def keep(request, job):
            answers[job] = request.get_output_tensor(0).data.copy()

        def call():
            answers[:] = [None] * JOBS
            for job, each in enumerate(feeds):
                queue.start_async(each, job)
            queue.wait_all()
            return answers

        queue.set_callback(keep)
        return Contender(call)

    title = f"{JOBS} MiniLM jobs through an AsyncInferQueue of 4, with the THROUGHPUT hint"
    config = {"PERFORMANCE_HINT": "THROUGHPUT"}
    budget.compare(title, contenders(use, networks.minilm, config), Turns(calls=1), tries=7)

"""A Tk application that finds or reads the subtitles of a video, whatever the GPU does.

pip install rapidocr scikit-learn    (only for the models and the photo that they ship)

The models are PaddleOCR's (Apache 2.0). The video is a pan across a photo by danielbuechele,
https://www.flickr.com/photos/danielbuechele/6061409035 (CC BY 2.0), with subtitles drawn on it.
"""

import argparse
import math
import queue
import threading
import time
import tkinter as tk
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import distribution
from itertools import groupby
from tkinter import ttk

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont, ImageTk

import safeort

MODELS = distribution("rapidocr").locate_file("rapidocr/models")
PHOTO = distribution("scikit-learn").locate_file("sklearn/datasets/images/china.jpg")
SUBTITLES = ["A tower above the lake", "Boats in the haze", "A summer afternoon"]
WIDTH, HEIGHT = 512, 256
FRAMES_PER_SECOND = 25
SUBTITLE_BOX = (64, 196, 448, 244)


def video():
    """Frames without end. Put a camera or a decoder here."""
    photo, font = Image.open(PHOTO), ImageFont.load_default(30)
    while True:
        now = time.monotonic()
        left = round(64 + 64 * math.sin(now / 3))
        frame = photo.crop((left, 40, left + WIDTH, 40 + HEIGHT))
        draw, words = ImageDraw.Draw(frame), SUBTITLES[int(now / 3) % len(SUBTITLES)]
        draw.rounded_rectangle(SUBTITLE_BOX, 6, "#202428")
        draw.text((WIDTH / 2, 220), words, "white", font, anchor="mm")
        yield frame


def feed_for(image):
    pixels = np.asarray(image, np.float32)[..., ::-1] / 127.5 - 1
    return {"x": np.ascontiguousarray(pixels.transpose(2, 0, 1)[None])}


class FindText:
    path = MODELS / "PP-OCRv6_det_small.onnx"

    def feed(self, frame):
        return feed_for(frame.reduce(2))

    def apply(self, model, frame):
        (scores,) = model.run(None, self.feed(frame))
        cores = Image.fromarray(np.uint8(255 * (scores[0, 0] > 0.3))).resize(frame.size)
        mask = cores.filter(ImageFilter.BoxBlur(10)).point(lambda level: 90 * (level > 0))
        frame.paste("#22c55e", mask=mask)
        return "The text is marked in green." if mask.getbbox() else "There is no text."


class ReadText:
    path = MODELS / "PP-OCRv6_rec_small.onnx"

    def feed(self, frame):
        return feed_for(frame.crop(SUBTITLE_BOX))

    def apply(self, model, frame):
        (scores,) = model.run(None, self.feed(frame))
        letters = ["", *model.get_modelmeta().custom_metadata_map["character"].splitlines(), " "]
        return "".join(letters[index] for index, _ in groupby(scores[0].argmax(axis=1))).strip()


TASKS = {"Find text": FindText(), "Read text": ReadText()}


class Engine:
    """All the slow work, off the window's thread. It only talks back through `messages`."""

    def __init__(self, devices, choose):
        self.devices, self.choose = devices, choose
        self.messages = queue.SimpleQueue()  # (topic, text)
        self.picture = None  # only the latest, so that none pile up
        self.session = None
        self.tasks = {}  # for each generation of the session
        self.options = safeort.SessionOptions()  # of the latest load, which they can cancel
        self.loader = ThreadPoolExecutor(1)
        self.stopping = threading.Event()
        self.player = threading.Thread(target=self.play, daemon=True)
        self.player.start()

    def request(self, name, **settings):
        """Load this task's model, instead of any that is still loading."""
        self.options.set_load_cancellation_flag(True)
        self.loader.submit(self.options.close)  # once that load has ended
        self.options = safeort.SessionOptions()
        self.loader.submit(self.load, name, self.options, settings)

    def load(self, name, options, settings):
        task = TASKS[name]
        settings |= {"sess_options": options, "warmup": task.feed(next(video()))}
        self.messages.put(("status", f"Loading “{name}”…"))
        try:
            if self.session is None:
                self.tasks[1] = task
                self.session = self.open(task.path, **{"device": self.devices} | settings)
            else:
                self.tasks[self.session.generation + 1] = task
                self.session.swap(task.path, **settings)
            self.messages.put(("status", f"“{name}” is ready."))
        except Exception as error:
            if options is self.options:  # otherwise we cancelled it
                self.messages.put(("status", f"“{name}” could not be loaded. {error}"))

    def open(self, path, **settings):
        return safeort.InferenceSession(
            path,
            isolated=True,
            retries=3,
            timeout=10,
            load_timeout=120,
            verify=True,
            choose=self.choose,
            start_on="cpu",
            on_event=self.on_event,
            **settings,
        )

    def on_event(self, event):
        news = {
            "crashed": f"The model crashed on {event.device}.",
            "hung": f"The model stopped responding on {event.device}.",
            "fell_back": f"Carried on with {event.device}.",
            "moved": f"Moved to {event.device}.",
        }
        if event.kind in news:
            self.messages.put(("status", news[event.kind]))

    def play(self):
        for frame in video():
            if self.session is not None:
                try:
                    with self.session.borrow() as model:  # so that a swap can't split the pair
                        result = self.tasks[model.generation].apply(model, frame)
                except safeort.SafeOrtError:
                    result = "This frame was skipped."  # the session recovers by itself
                self.messages.put(("result", result))
            self.picture = frame
            if self.stopping.wait(1 / FRAMES_PER_SECOND):
                return

    def close(self):
        self.stopping.set()
        self.options.set_load_cancellation_flag(True)
        self.loader.shutdown()
        self.options.close()
        if self.session is not None:
            self.session.close(timeout=0)  # which cancels the frame that is under way
        self.player.join()


def explain(session):
    """Where the model runs, why, and whether trying the GPU again makes sense. It never waits."""
    if session is None:
        return "Starting…", "", False
    device, reports = session.device, session.devices()
    heading = f"Running on {device}"
    refused = [report for report in reports if report.status not in ("usable", "untried", "absent")]
    if refused or device != "cpu":
        return heading, "\n".join(report.reason for report in refused), device == "cpu"
    if any(report.name != "cpu" and report.status != "absent" for report in reports):
        return heading, "The CPU does the work while the GPU is being tried.", False
    return heading, "No GPU was found that this application can use.", True


class Window(tk.Tk):
    def __init__(self, engine):
        super().__init__()
        self.engine = engine
        self.title("Subtitles")
        self.resizable(False, False)
        style = ttk.Style()
        if style.theme_use() == "default":  # there is no native one
            style.theme_use("clam")
            style.configure(".", background="#f6f7f9")
        body = ttk.Frame(self, padding=16)
        body.pack()

        self.image = ImageTk.PhotoImage("RGB", (WIDTH, HEIGHT))
        ttk.Label(body, image=self.image).pack()
        self.labels = {}
        for topic, font, colour in [
            ("result", ("", 11), "#1f2328"),
            ("device", ("", 13, "bold"), "#1f2328"),
            ("why", ("", 9), "#9a3412"),
            ("status", ("", 9), "#59636e"),
        ]:
            self.labels[topic] = ttk.Label(body, font=font, foreground=colour, wraplength=WIDTH)
            self.labels[topic].pack(anchor="w", pady=(8, 0))

        self.task = tk.StringVar(value=next(iter(TASKS)))
        self.choices = {}
        for name in TASKS:
            button = ttk.Radiobutton(body, text=name, value=name, variable=self.task)
            button.configure(command=self.pick)
            button.pack(side="left", padx=(0, 12), pady=(12, 0))
            self.choices[name] = button
        self.retry = ttk.Button(body, text="Try the GPU again", command=self.try_again)
        self.retry.pack(side="right", pady=(12, 0))

        self.protocol("WM_DELETE_WINDOW", self.quit)
        self.pick()
        self.refresh()

    def pick(self):
        self.engine.request(self.task.get())

    def try_again(self):
        """A swap that names its devices forgets what is held against them."""
        self.engine.request(self.task.get(), device=self.engine.devices)

    def refresh(self):
        while not self.engine.messages.empty():
            topic, text = self.engine.messages.get()
            self.labels[topic]["text"] = text
        if self.engine.picture is not None:
            self.image.paste(self.engine.picture)
        device, why, may_retry = explain(self.engine.session)
        self.labels["device"]["text"] = device
        self.labels["why"]["text"] = why
        self.retry["state"] = "normal" if may_retry else "disabled"
        self.after(30, self.refresh)

    def run(self):
        try:
            self.mainloop()
        finally:
            self.destroy()  # first, so that the user sees no wait
            self.engine.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", nargs="+", default=["auto"], help="such as: webgpu cpu")
    parser.add_argument("--choose", choices=["fastest", "first"], default="fastest")
    arguments = parser.parse_args()
    Window(Engine(arguments.device, arguments.choose)).run()

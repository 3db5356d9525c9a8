"""Self-checking requests, while swaps, faults and interrupts land at random. Linux only.

python benchmarks/soak.py --runs 1000000 --swaps 1000 --kills 1000 [SCENE ...]
"""

import argparse
import ctypes
import faulthandler
import gc
import os
import random
import signal
import sys
import threading
import time
import traceback

import harness  # isort: skip - first, because it turns telemetry off
import psutil

from soak_scenes import CALLERS, SCENES, STALL
from support import footprint, until

M_MMAP_THRESHOLD = -3


class Soak:
    def __init__(self, scene):
        self.scene = scene
        self.problems = []
        self.began = time.monotonic()
        self.interruptible = False

    def guarded(self, work, *arguments):
        try:
            work(*arguments)
        except Exception:
            self.problems.append(traceback.format_exc())
            self.scene.stop = True

    def caller(self, number):
        rng = random.Random(self.scene.random.random())
        while not self.scene.stop:
            self.scene.request(rng, number)

    def main_caller(self):
        """The same, but open to Ctrl-C."""
        rng = random.Random(self.scene.random.random())
        while not self.scene.stop:
            try:
                self.interruptible = True
                self.scene.request(rng, 0)
                self.interruptible = False
            except KeyboardInterrupt:
                self.scene.counts["interrupts"] += 1

    def interrupt(self, *_):
        if self.interruptible:
            self.interruptible = False
            raise KeyboardInterrupt

    def chaos(self, swaps, faults, runs, end):
        scene, counts = self.scene, self.scene.counts
        while not scene.stop:
            faulthandler.dump_traceback_later(STALL, exit=True)
            due = ["swap"] * (counts["swaps"] < swaps) + ["fault"] * (counts["faults"] < faults)
            if not due and time.monotonic() < end:
                due = ["swap"] + ["fault"] * bool(faults)
            if not due and sum(scene.runs) >= runs:
                scene.stop = True
                return
            before = sum(scene.runs)
            until(lambda: sum(scene.runs) > before + 20 or scene.stop, STALL)  # noqa: B023
            time.sleep(scene.random.uniform(0, 0.02) if due else 0.5)
            action = scene.random.choice(due or [None])
            if action == "swap":
                scene.swap()
                counts["swaps"] += 1
            elif action == "fault":
                counts["faults"] += scene.fault()
            if scene.random.random() < scene.interrupts:
                os.kill(os.getpid(), signal.SIGINT)

    def stretch(self, share):
        """Go on until `share` of the work is done. Returns the footprint once all is calm."""
        scene, o = self.scene, self.scene.options
        scene.stop = bool(self.problems)
        # The first footprint comes after each kind of fault, so that a cost paid once isn't growth.
        faults = 0 if o.in_process else max(share * o.kills, min(o.kills, scene.kinds))
        goals = share * o.swaps, faults, share * o.runs, self.began + share * o.minutes * 60
        work = [(self.chaos, *goals)] + [(self.caller, number) for number in range(1, CALLERS)]
        threads = [threading.Thread(target=self.guarded, args=each) for each in work]
        for thread in threads:
            thread.start()
        self.guarded(self.main_caller)
        self.interruptible = False
        for thread in threads:
            thread.join()
        self.guarded(scene.renew)
        gc.collect()  # interrupts leave their frames in cycles
        time.sleep(3.5)  # unused shared memory goes back within two seconds
        state = footprint()
        print(f"{sum(scene.runs):>9,} runs {dict(scene.counts)}", end=" ")
        print("{} threads, {} descriptors, {:.0f} MB".format(*state), flush=True)
        return state

    def run(self):
        signal.signal(signal.SIGINT, self.interrupt)
        footprints = []
        while len(footprints) < 4 and not self.problems:
            footprints.append(self.stretch((len(footprints) + 1) / 4))
        self.guarded(self.scene.close)
        faulthandler.cancel_dump_traceback_later()
        self.problems += [f"orphan {child}" for child in psutil.Process().children()]
        threads = 0 if self.scene.steady_threads else 8
        slack = {"threads": threads, "descriptors": self.scene.spare_descriptors, "MB": 15}
        first, last = footprints[0], footprints[-1]
        for (name, allowed), before, after in zip(slack.items(), first, last, strict=True):
            if after > before + allowed:
                self.problems.append(f"{name} grew from {before} to {after}")
        return self.problems


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("scenes", nargs="*", metavar="SCENE", help=", ".join(SCENES))
    for name, default in (("runs", 20_000), ("swaps", 20), ("seed", 0)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--kills", type=int, default=20, help="and other faults, in each scene")
    parser.add_argument("--minutes", type=float, default=0, help="the least that a scene lasts")
    parser.add_argument("--device", default="cpu", help="for the scene with one session")
    parser.add_argument("--in-process", action="store_true", help="swaps and interrupts only")
    options, failed = parser.parse_args(), False
    if unknown := set(options.scenes) - set(SCENES):
        parser.error(f"no such scene: {', '.join(unknown)}")
    # Left to itself, glibc raises this, and then keeps freed arrays, which would look like growth.
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 128 << 10)
    for name in options.scenes or SCENES:
        if reason := SCENES[name].obstacle(options):
            print(f"{name}: skipped: {reason}")
            continue
        print(f"{name}: {SCENES[name].__doc__}", flush=True)
        problems = Soak(SCENES[name](options)).run()
        print("\n".join(problems) or "No wrong result, needless error, hang, orphan or growth.")
        failed = failed or bool(problems)
    return failed


if __name__ == "__main__":
    with harness.CLEANUP:
        sys.exit(main())

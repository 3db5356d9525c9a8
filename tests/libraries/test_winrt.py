"""Real Windows Runtime objects behind proxies. These are classes that Wine has too."""

import importlib.util
import queue
import sys

import numpy as np
import pytest

import safeort

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("winrt"), reason="needs winrt-*")


def test_windows_runtime_objects():
    with safeort.WorkerPool() as pool:
        system, foundation, speech, threading, ml = (
            pool.import_module(f"winrt.{name}", timeout=60)
            for name in (
                "system",
                "windows.foundation",
                "windows.media.speechsynthesis",
                "windows.system.threading",
                "windows.ai.machinelearning",
            )
        )
        assert isinstance(speech.SpeechSynthesizer(), speech.SpeechSynthesizer)
        voices = speech.SpeechSynthesizer.all_voices
        assert len(voices) == voices.size and foundation.Point(1, 2) == foundation.Point(1, 2)
        assert np.asarray(system.Array(system.Single, np.ones(2, "f"))).tolist() == [1, 1]
        assert int(ml.LearningModelDeviceKind.DIRECTX) == 2
        with pytest.raises(OSError) as found:
            ml.LearningModel.load_from_file_path("missing.onnx")
        assert found.value.winerror < 0
        heard = queue.Queue()  # from one of Windows' own threads
        action = threading.ThreadPool.run_async(lambda given: heard.put(type(given).__name__))
        assert heard.get(timeout=60) == type(action).__name__
    assert "winrt.windows.foundation" not in sys.modules

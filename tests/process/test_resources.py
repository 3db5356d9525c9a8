import pytest

from support import linux_only, script

pytestmark = linux_only


@pytest.mark.slow
def test_close_gives_back_threads_and_memory_whatever_the_caller_keeps(mode):
    """Hazards 4, 5 and 6."""
    script(
        """
        import gc
        gc.disable()
        big = proto('''g (float[N] x, int64[1] i) => (float[1] y)
            {k = Gather(w, i) a = Add(x, k) b = Mul(a, x) y = ReduceMax(b)}''')
        big.graph.initializer.extend(weighted(1, 10_000_000).graph.initializer)
        big, x = big.SerializeToString(), np.ones(10_000_000, "f")
        feed, kept = WEIGHTED_FEED | {"x": x}, []
        def cycle():
            with safeort.SessionOptions() as options:
                options.intra_op_num_threads = 3
                session = safeort.InferenceSession(big, options, timeout=60, **MODE)
            kept.extend([session, session.run(None, feed), session.get_inputs()])
            kept.extend([session.get_modelmeta(), session.input_names, session.borrow()])
            binding = session.io_binding()
            binding.bind_cpu_input("x", x), binding.bind_cpu_input("i", feed["i"])
            binding.bind_output("y")
            session.run_with_iobinding(binding)
            kept.extend([binding, binding.get_outputs()])
            for mistake in (
                lambda: session.run(None, feed | {"x": X[None]}),
                lambda: session.run(["nothing"], feed),
                lambda: session.swap(big, validate=lambda candidate: 1 / 0),
            ):
                with pytest.raises(safeort.SafeOrtError) as caught:
                    mistake()
                kept.append(caught.value)
            session.close()
        cycle()
        time.sleep(0.2)
        threads, descriptors, memory = footprint()
        for _ in range(2 if MODE["isolated"] else 5):
            cycle()
        until(lambda: footprint()[0] <= threads, 5)
        assert footprint()[1] == descriptors
        assert footprint()[2] < memory + 15, (footprint(), memory)
        """,
        MODE=mode,
    )


def test_twenty_sessions_leave_nothing(device):
    script(
        """
        source = weighted(1, 2_000_000).SerializeToString()
        safeort.InferenceSession(source, device=DEVICE).close()
        threads, descriptors, memory = footprint()
        sessions = [safeort.InferenceSession(source, device=DEVICE) for _ in range(20)]
        for session in sessions:
            session.run(None, WEIGHTED_FEED)
        assert footprint()[2] > memory + 100
        for session in sessions:
            session.close()
        until(lambda: footprint()[0] <= threads + os.cpu_count(), 5)  # which TBB may keep
        assert footprint()[1] == descriptors and footprint()[2] < memory + 20, (footprint(), memory)
        """,
        DEVICE=device,
    )


def test_a_call_that_met_a_fault_lets_go_of_its_input_without_the_collector(device):
    script(
        """
        import contextlib, gc, warnings, weakref
        from safeort import testing
        gc.disable()
        warnings.simplefilter("ignore", safeort.FallbackWarning)
        def check(session, fault=lambda session: None):
            x = np.arange(100_000, dtype="f")
            held = weakref.ref(x)
            fault(session)
            with contextlib.suppress(safeort.SafeOrtError):
                session.run(None, {"x": x})
            del x
            until(lambda: held() is None, 10)
        def lose_worker_unnoticed(session):
            backend = backend_of(session)
            backend._hooks = backend._hooks._replace(lost=lambda error: None)
            kill(*session.worker_pids)
            until(lambda: not backend.ready())
        with safeort.InferenceSession(tagged(1), device=DEVICE, isolated=True) as session:
            for fault in (testing.crash_next_run, testing.lose_device, lose_worker_unnoticed):
                check(session, fault)
                assert session.run(None, {"x": np.ones(1, "f")})[0] == 2
        for devices in (["cuda"], ["cuda", DEVICE]):
            with testing.fake_device("cuda", wrong=True):
                with safeort.InferenceSession(tagged(1), device=devices, verify=True) as session:
                    check(session)
        """,
        DEVICE=device,
    )

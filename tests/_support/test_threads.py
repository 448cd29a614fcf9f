import threading
from contextlib import closing

from threadpoolctl import threadpool_info, threadpool_limits

from nnunet_fbp._support.threads import thread_imap, thread_map


def test_overlapping_calls_give_blas_its_threads_back():
    def counts():
        return [library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"]

    with threadpool_limits(2, "blas"):
        first, second = thread_imap(abs, [1, 2]), thread_imap(abs, [1, 2])
        next(first), next(second), list(first)
        assert 1 in counts()
        list(second)
        assert set(counts()) == {2}


def test_stopping_a_call_stops_the_calls_within_it():
    begun, done = threading.Event(), []

    def step(number):
        begun.set()
        done.append(threading.Event().wait(0.01))

    with closing(thread_imap(lambda count: thread_map(step, range(count)), [0, 2000])) as results:
        next(results)
        begun.wait()
    assert 0 < len(done) < 2000

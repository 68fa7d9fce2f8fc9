import pytest

from pliant.backends.cpu import threads


@pytest.fixture(autouse=True)
def restore_the_thread_count():
    count = threads.get_num_threads()
    yield
    threads.set_num_threads(count)

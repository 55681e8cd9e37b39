import asyncio
import sys
from contextlib import aclosing

import psutil
import pytest

from knowledge.errors import ParseError, translate_worker_errors
from runtime.errors import StorageError, UserError, WorkerCrashedError, WorkerMemoryError, WorkerTimeoutError
from runtime.process_pool import ProcessPool, WorkerLimits
from tests.harness.polling import wait_until
from tests.runtime import faulty_workers


def has_exited(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


async def collect_results(pool, function, *arguments):
    return [result async for result in pool.run(function, *arguments)]


@pytest.mark.parametrize(
    ("function", "timeout_seconds", "expected_class", "expected_message"),
    [
        (faulty_workers.kill_process, 60, WorkerCrashedError, "stopped unexpectedly"),
        (faulty_workers.consume_cpu, 1, WorkerTimeoutError, "too long"),
        (faulty_workers.consume_memory, 60, WorkerMemoryError, "too much memory"),
    ],
)
async def test_worker_failure_has_its_own_class_and_message(
    function, timeout_seconds, expected_class, expected_message
):
    pool = ProcessPool(WorkerLimits(timeout_seconds, 200_000_000, 60))
    with pytest.raises(ParseError, match=expected_message) as exception_info, translate_worker_errors():
        await collect_results(pool, function)
    assert type(exception_info.value.__cause__) is expected_class


@pytest.mark.parametrize("error_class", [ParseError, StorageError, UserError])
async def test_pinyon_error_keeps_its_class_and_worker_is_reused(error_class):
    pool = ProcessPool(WorkerLimits(60, 10**9, 60))
    results = pool.run(faulty_workers.raise_error, error_class.__name__)
    pid = await anext(results)
    with pytest.raises(error_class, match=r"^The input is invalid\.$"):
        await anext(results)
    assert await collect_results(pool, faulty_workers.yield_pid) == [pid]
    await pool.close()


async def test_unexpected_exception_is_reported_as_crash():
    pool = ProcessPool(WorkerLimits(60, 10**9, 60))
    with pytest.raises(WorkerCrashedError):
        await collect_results(pool, faulty_workers.raise_error, "OSError")


async def test_worker_is_reused_until_idle_timeout():
    pool = ProcessPool(WorkerLimits(60, 10**9, 0.2))
    [pid] = await collect_results(pool, faulty_workers.yield_pid)
    assert await collect_results(pool, faulty_workers.yield_pid) == [pid]
    await wait_until(lambda: has_exited(pid))
    assert await collect_results(pool, faulty_workers.yield_pid) != [pid]
    await pool.close()


async def test_busy_worker_blocks_no_other_call_and_exits_on_close():
    pool = ProcessPool(WorkerLimits(600, 10**9, 60))
    async with aclosing(pool.run(faulty_workers.block_in_sleep)) as results:
        busy_pid = await anext(results)
        assert await collect_results(pool, faulty_workers.yield_pid) != [busy_pid]
    assert has_exited(busy_pid)
    await pool.close()


async def test_busy_worker_exits_when_parent_is_killed(request):
    script = """
import asyncio
from runtime.process_pool import ProcessPool, WorkerLimits
from tests.runtime.faulty_workers import block_in_sleep
async def main():
    async for pid in ProcessPool(WorkerLimits(600, 10**9, 60)).run(block_in_sleep):
        print(pid, flush=True)
asyncio.run(main())
"""
    parent = await asyncio.create_subprocess_exec(
        sys.executable, "-c", script, stdout=asyncio.subprocess.PIPE, cwd=request.config.rootpath
    )
    worker_pid = int(await parent.stdout.readline())
    assert not has_exited(worker_pid)
    parent.kill()
    await parent.wait()
    await wait_until(lambda: has_exited(worker_pid))

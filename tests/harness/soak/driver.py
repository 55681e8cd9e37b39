"""Generates the soak test's traffic, crashes and faults. The tests run a short soak, `benchmarks.soak` a full one."""

import asyncio
import random
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

import psutil

from tests.fakes.model_server import FakeModelServer
from tests.fakes.telegram import FakeTelegram
from tests.harness.polling import wait_until
from tests.harness.soak.daemon import MonitoredDaemon
from tests.harness.soak.delivery_tracker import QUESTION_PATTERN, DeliveryTracker
from tests.harness.soak.payloads import PayloadTracker, sample_outcome

USER_IDS = range(101, 106)
FLOODING_USER_ID = 106
BLOCKING_USER_ID = 107
UNAUTHORIZED_USER_ID = 108
TOPIC_WORDS = [
    "garden",
    "train",
    "invoice",
    "river",
    "recipe",
    "meeting",
    "piano",
    "winter",
    "ladder",
    "museum",
    "tomato",
    "letter",
    "harbour",
    "lamp",
]
BLOCKING_USER_QUESTION = "Is anybody there?"  # It has no question marker, because no answer can be delivered.
# Each user, the flooding user and the group may have a table worker. There are also a vector worker and two parsers.
MAX_CHILD_PROCESSES = len(USER_IDS) + 2 + 3
PIPES_PER_CHILD_PROCESS = 3
MAX_IDLE_CONNECTION_GROWTH = 10
INDEX_READY_TIMEOUT_SECONDS = 300
STALL_TIMEOUT_SECONDS = 60  # This exceeds every request timeout in the daemon.
FAULT_RATES = {"429": 0.02, "502": 0.03, "drop": 0.03}
HANG_FAULT_RATES = {"hang": 0.03, "unanswered": 0.02}  # These faults last until a timeout or the next kill.
FAILURE_METRICS = (
    "unanswered",
    "answered_twice",
    "out_of_order",
    "unexplained_duplicates",
    "orphans",
    "updates_confirmed_on_full_disk",
    "starved_by_flood",
    "resource_leaks",
    "facts_lost",
    "facts_extracted_twice",
    "attachments_missing_from_prompt",
    "cross_tenant_leaks",
)


@dataclass(frozen=True)
class SoakConfig:
    """The size of a soak test. Each field is also an option of `benchmarks.soak`.

    Attributes:
        worker_kills: The number of kills of a ready vector worker, in addition to the random kills during its
            startup. With 0, the daemon runs without a vector worker.
        hangs: The number of times that a poll and a send hang until their timeout, which takes 35 seconds.
    """

    messages: int = 2000
    kills: int = 200
    worker_kills: int = 2
    hangs: int = 1
    seed: int = 1


class SoakDriver:
    def __init__(self, config, telegram):
        self.config = config
        self.delivery_tracker = DeliveryTracker()
        self.payload_tracker = PayloadTracker(random.Random(config.seed))
        self.metrics = Counter()
        self.shared_bot = telegram.add_bot("shared_bot")
        self.dedicated_bot = telegram.add_bot("own_bot")
        self.shared_bot.fault_hook = self._choose_fault
        self.dedicated_bot.fault_hook = self._choose_fault
        self.group = telegram.create_group(self.shared_bot, self.dedicated_bot, supergroup=True)
        self.settings = {
            "TELEGRAM_BOT_TOKEN_CODER": self.dedicated_bot.token,
            "TELEGRAM_ALLOWED_USERS": ",".join(map(str, [*USER_IDS, FLOODING_USER_ID, BLOCKING_USER_ID])),
            "PINYON_MODEL_CONCURRENCY": "4",
            "PINYON_MODEL_SEES_IMAGES": "true",
            "PINYON_EMBEDDING_MODEL": "" if config.worker_kills else "none",  # An empty value selects the default.
        }
        self._rng = random.Random(config.seed)
        self._fault_rng = random.Random(config.seed)
        self._fault_rates = {}
        self._flood_question_ids = range(0)
        self._control_user_answered = asyncio.Event()

    async def run(self, daemon):
        """Run every phase against `daemon`, and return the metrics."""
        self.daemon = daemon
        flood_message_count = self.config.messages // 10
        await self._run_phase("crash", self._run_crash_phase(5 * flood_message_count))
        await self._run_phase("flood", self._run_flood_phase(flood_message_count))
        await self._run_phase("full_disk", self._run_full_disk_phase())
        await self._run_phase("steady_state", self._run_steady_state_phase())
        await daemon.simulate_crash()
        with suppress(AssertionError):
            await wait_until(lambda: not daemon.count_orphans(), timeout_seconds=30)
        return {
            "messages": self.delivery_tracker.question_count,
            **self.delivery_tracker.compute_metrics(),
            **self.payload_tracker.compute_metrics(daemon.home / "pinyon.db"),
            "orphans": daemon.count_orphans(),
            **self.metrics,
            "unexpected_messages": dict(self.delivery_tracker.count_unexpected_messages()),
        }

    async def generate_response(self, request):
        """Model script for turns."""
        await asyncio.sleep(0.03)  # The delay lets some kills happen during generation.
        if request.last_user_content.endswith(BLOCKING_USER_QUESTION):
            return "Yes."
        question_id = int(QUESTION_PATTERN.findall(request.last_user_content)[-1])
        if question_id in self._flood_question_ids:
            # A flood is coalesced into few turns, so the first must be slow for the flood to last.
            with suppress(TimeoutError):
                await asyncio.wait_for(self._control_user_answered.wait(), 30)
        unanswered_text = "\n".join(request.unanswered_texts)
        question_ids = self.delivery_tracker.get_question_batch(unanswered_text)
        tool_calls = self.payload_tracker.inspect_request(request, question_ids)
        return tool_calls or self.delivery_tracker.build_answer(unanswered_text)

    async def _run_phase(self, name, coroutine):
        started_at = time.monotonic()
        await coroutine
        self._fault_rates = {}
        await self._wait_for_answers()
        self.metrics[f"{name}_phase_seconds"] = round(time.monotonic() - started_at)

    async def _run_crash_phase(self, message_count):
        """Kill the daemon repeatedly, and send half of the messages while it is not running."""
        self._fault_rates = FAULT_RATES | HANG_FAULT_RATES
        startup_seconds = 1
        for index in range(self.config.kills):
            batch_size = message_count * (index + 1) // self.config.kills - self.delivery_tracker.question_count
            offline_count = batch_size // 2
            online_count = batch_size - offline_count
            self._send_random_questions(offline_count)
            should_kill_during_startup = self._rng.random() < 0.1
            if should_kill_during_startup:
                await self._start_daemon(wait_for_poll=False)
                uptime_seconds = self._rng.uniform(0, startup_seconds)
            else:
                startup_seconds = await self._start_daemon()
                uptime_seconds = self._rng.uniform(0, 0.8)
            for _ in range(online_count):
                self._send_random_questions(1)
                await asyncio.sleep(uptime_seconds / online_count)
            if self._rng.random() < 0.1:
                self.metrics["worker_kills_during_startup"] += self.daemon.kill_children()
            await self.daemon.simulate_crash()
            self.metrics["kills"] += 1
        self._fault_rates = {}
        await self._start_daemon()

    async def _run_flood_phase(self, message_count):
        """Check that a control user who writes after a flood is answered while the flood is still pending."""
        flooding_user = self.shared_bot.get_private_user(FLOODING_USER_ID)
        control_user = self.shared_bot.get_private_user(USER_IDS[1])
        blocking_user = self.shared_bot.get_private_user(BLOCKING_USER_ID)
        blocking_user.chat.is_blocked = True
        for _ in range(message_count // 4):
            blocking_user.send_text(BLOCKING_USER_QUESTION)
        first_question_id = self.delivery_tracker.question_count
        self._flood_question_ids = range(first_question_id, first_question_id + message_count)
        for _ in range(message_count):
            self._send_question(flooding_user, self.shared_bot)
        self._send_question(control_user, self.shared_bot)
        await self._wait_for_answers(control_user.chat)
        pending_count = self.delivery_tracker.count_pending_turns(flooding_user.chat)
        self.metrics["flood_turns_pending_at_control_answer"] = pending_count
        self.metrics["starved_by_flood"] = int(pending_count == 0)
        self._control_user_answered.set()

    async def _run_full_disk_phase(self):
        """Check that the daemon confirms no update to Telegram while it cannot store it."""
        if not hasattr(psutil, "RLIMIT_FSIZE"):
            self.metrics["full_disk_phase_skipped"] = 1
            return
        self._send_random_questions(10)
        await self.shared_bot.wait_until_confirmed()
        self.daemon.set_file_size_limit(1)  # The turns for those questions are still running.
        await asyncio.sleep(0.2)
        first_update_id = self.shared_bot.next_update_id
        poll_count = self._get_poll_count()
        for user_id in USER_IDS:
            self._send_question(self.shared_bot.get_private_user(user_id), self.shared_bot)
        await self._wait_for_poll_count(poll_count + 3)
        unconfirmed_count = sum(update["update_id"] >= first_update_id for update in self.shared_bot.updates)
        self.metrics["updates_confirmed_on_full_disk"] = len(USER_IDS) - unconfirmed_count
        self.daemon.set_file_size_limit(psutil.RLIM_INFINITY)

    async def _run_steady_state_phase(self):
        """Send the remaining messages to one process, and compare its resource usage at the midpoint and the end."""
        message_count = self.config.messages - self.delivery_tracker.question_count
        for _ in range(self.config.worker_kills):
            await self._wait_for_vector_worker()
            self._send_random_questions(min(20, message_count // 10))
            await self._wait_for_answers()
            self.metrics["worker_kills_when_ready"] += self.daemon.kill_children()
        for _ in range(self.config.hangs):
            self.shared_bot.inject_fault("getUpdates", "hang")
            self.dedicated_bot.inject_fault("sendMessage", "hang")
            self.metrics["hangs_until_timeout"] += 2
        midpoint_usage = await self._measure_usage_after(self.config.messages - message_count // 2)
        final_usage = await self._measure_usage_after(self.config.messages)
        # The numbers of idle connections and of per-tenant table workers vary without a leak.
        new_child_count = max(0, final_usage["child_processes"] - midpoint_usage["child_processes"])
        allowed_growth = {
            "rss_mb": midpoint_usage["rss_mb"] // 20,
            "open_files": MAX_IDLE_CONNECTION_GROWTH + PIPES_PER_CHILD_PROCESS * new_child_count,
            "child_processes": MAX_CHILD_PROCESSES - midpoint_usage["child_processes"],
        }
        for name, growth in allowed_growth.items():
            self.metrics["resource_leaks"] += final_usage[name] > midpoint_usage[name] + growth
            self.metrics[f"{name}_at_midpoint_and_end"] = [midpoint_usage[name], final_usage[name]]

    async def _measure_usage_after(self, total_question_count):
        """Send questions until `total_question_count` is reached, and return the resource usage once idle."""
        self._fault_rates = FAULT_RATES
        while self.delivery_tracker.question_count < total_question_count:
            self._send_random_questions(1)
            await asyncio.sleep(0.02)
        await self._wait_for_answers()
        if self.config.worker_kills:
            await self._wait_for_vector_worker()
        return self.daemon.get_resource_usage()

    async def _start_daemon(self, *, wait_for_poll=True):
        """Start the daemon, and return the elapsed seconds."""
        started_at = time.monotonic()
        poll_count = self._get_poll_count()
        # The margin covers a request of the killed process that is still in a socket buffer.
        self.delivery_tracker.daemon_start_times.append(started_at + 0.1)
        await self.daemon.start()
        if wait_for_poll:
            await self._wait_for_poll_count(poll_count + 1)
        return time.monotonic() - started_at

    def _get_poll_count(self):
        return self.shared_bot.call_counts["getUpdates"]

    async def _wait_for_poll_count(self, min_poll_count):
        def has_polled():
            self.daemon.assert_running()
            return self._get_poll_count() >= min_poll_count

        await wait_until(has_polled, description=f"poll {min_poll_count}")

    async def _wait_for_vector_worker(self):
        """Poll the status at long intervals, because each query starts a process that competes with the worker."""
        deadline = time.monotonic() + INDEX_READY_TIMEOUT_SECONDS
        while True:
            status = await self.daemon.get_status()
            if status["search"] == "ready":
                return
            assert time.monotonic() < deadline, f"the search status is still {status['search']!r}"
            await asyncio.sleep(2)

    async def _wait_for_answers(self, chat=None):
        """Wait until no turn is pending in `chat` (by default, in any chat) or progress has stalled."""
        pending_count = self.delivery_tracker.count_pending_turns(chat)
        last_progress_at = time.monotonic()
        while pending_count and time.monotonic() < last_progress_at + STALL_TIMEOUT_SECONDS:
            await asyncio.sleep(0.02 if chat else 0.2)
            self.daemon.assert_running()
            previous_count = pending_count
            pending_count = self.delivery_tracker.count_pending_turns(chat)
            if pending_count != previous_count:
                last_progress_at = time.monotonic()

    def _send_random_questions(self, question_count):
        for _ in range(question_count):
            user_id = self._rng.choice(USER_IDS)
            bot = self._rng.choice([self.shared_bot, self.dedicated_bot])
            fragment_count = 2 if self._rng.random() < 0.05 else 1
            is_group_message = self._rng.random() < 0.2
            if is_group_message:
                self.group.get_user(UNAUTHORIZED_USER_ID, "Member").send_text("Nice weather today.")
                agent = "coder" if bot is self.dedicated_bot else self._rng.choice(["assistant", "researcher"])
                user = self.group.get_user(user_id, f"Person {user_id}")
                self._send_question(user, bot, fragment_count, mention=f"{agent}, ")
            else:
                self._send_question(bot.get_private_user(user_id), bot, fragment_count)

    def _send_question(self, user, bot, fragment_count=1, mention=""):
        topics = " and the ".join(self._rng.sample(TOPIC_WORDS, 3))
        question_id = self.delivery_tracker.question_count
        coalescing_key = (user.payload["id"], mention)
        marker = self.delivery_tracker.register_question(user.chat, bot, fragment_count, coalescing_key)
        self.payload_tracker.send_question(user, f"{mention}what about the {topics}? {marker}", question_id)

    def _choose_fault(self, method, parameters):
        """Return the fault to inject into a Bot API call, or None."""
        fault = sample_outcome(self._fault_rng, self._fault_rates)
        if method == "getMe" or (fault in HANG_FAULT_RATES and method not in ("getUpdates", "sendMessage")):
            return None
        if fault:
            self.metrics[f"faults_{fault}"] += 1
        if fault in ("drop", "unanswered") and method == "sendMessage":
            self.delivery_tracker.lost_responses[parameters["text"]] += 1
        return fault


async def run_soak(config, directory):
    """Run a soak test with its home under `directory`, and return the metrics."""
    async with FakeTelegram() as telegram, FakeModelServer(record_requests=False) as model:
        driver = SoakDriver(config, telegram)
        model.script = driver.generate_response
        model.extraction_script = driver.payload_tracker.extract_facts
        daemon = MonitoredDaemon(directory / "home", telegram, driver.shared_bot, model, **driver.settings)
        try:
            return await driver.run(daemon)
        finally:
            if daemon.process:
                await daemon.kill_process()


def get_failures(metrics):
    """Return the nonzero metrics that indicate a failure."""
    return {name: metrics[name] for name in FAILURE_METRICS if metrics.get(name)}

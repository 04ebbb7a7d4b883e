"""Runs one batch, from wherever an earlier run stopped, until it has ended or the run is cancelled."""

import asyncio
import contextlib
import operator
import time
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from functools import partial

from gateway.apis.request import Request
from gateway.apis.routes import ROUTES
from gateway.batches import results
from gateway.batches.feeder import LineCosts, ModelFeeder
from gateway.batches.folder import TenantFolder
from gateway.batches.lines import BatchLine, InputSummary, next_lines, read_lines, summarise
from gateway.batches.pacing import LinesLeft
from gateway.batches.records import BatchRecord, FileRecord
from gateway.batches.results import ResultFile
from gateway.disk import DataFolder
from gateway.errors import GatewayError
from gateway.gateway import Gateway
from gateway.model import Model
from gateway.settings import BatchSettings
from gateway.tenants import Tenant

_SAVE_EVERY_S = 0.5
_RESUME_AFTER_S = 2.0  # after a restart, so that clients are back first and the pace allows for them
_MOST_READERS = 8
_READ_BYTES = 256 * 1024
_MOST_UNSAVED_BYTES = 8 * 2**20
_MOST_FAILURES = 3  # of replicas, for one line
_RETRY_S, _LONGEST_RETRY_S = 1.0, 30.0
_EXPIRED = GatewayError(408, "batch_expired", "The batch's completion window ended before it was answered.")


class BatchRun:
    def __init__(
        self,
        batch: BatchRecord,
        tenant: str,
        gateway: Gateway,
        disk: DataFolder,
        settings: Callable[[], BatchSettings],
        feeder_of: Callable[[Model], ModelFeeder],
    ) -> None:
        self.batch, self._tenant_name, self._gateway = batch, tenant, gateway
        self._disk, self._folder = disk, TenantFolder.of(disk.path, tenant)
        self._settings, self._feeder_of = settings, feeder_of
        self._unanswered: Counter[str | None] = Counter()  # by the model's name in the file
        self._looked_for: set[str | None] = set()  # among replicas' adapters
        self._costs: dict[Model, LineCosts] = {}
        self._unsaved: tuple[list[bytes], list[bytes]] = [], []  # for the output file and the error file
        self._unsaved_bytes = 0
        self._answered: set[int] = set()  # line numbers
        self._files: list[ResultFile] = []

    def lines_left(self) -> Iterator[tuple[Model, LinesLeft]]:
        if tenant := self._gateway.tenants.current.get(self._tenant_name):
            for name, count in (+self._unanswered).items():
                with contextlib.suppress(GatewayError):  # those lines fail without a replica
                    model = self._gateway.catalog.find(name, tenant)
                    time_s = self.batch.expires_at - time.time()
                    yield model, LinesLeft(count, self._costs_on(model).line_units, time_s)

    async def run(self) -> None:
        """Raises if the disk fails. What has been answered is saved however it ends."""
        if self.batch.status == "in_progress":
            await asyncio.sleep(_RESUME_AFTER_S)
        try:
            status = await self._answer_lines() if await self._disk.run(self._open) else "failed"
            self._unanswered.clear()
            await self._save()
            await self._disk.run(self._finish, status)
        except asyncio.CancelledError:
            with contextlib.suppress(GatewayError):
                await self._save()
            raise
        finally:
            self._unanswered.clear()
            await self._disk.run(self._close)

    async def _answer_lines(self) -> str:
        """Gives the status that the batch ends in."""
        feeding = asyncio.create_task(self._feed())
        try:
            while not feeding.done():
                if await self._save():
                    return "cancelled"
                if time.time() > self.batch.expires_at:
                    return "expired"
                await asyncio.wait([feeding], timeout=_SAVE_EVERY_S)
        finally:
            feeding.cancel()
            await asyncio.wait([feeding])
        try:
            feeding.result()
        except ExceptionGroup as errors:  # the disk's error, as the runner expects it
            raise errors.exceptions[0] from None
        return "completed"

    async def _feed(self) -> None:
        """The commonest models each have a reader, so one with no replica holds up only its own lines."""
        own_reader = [name for name, _ in self._unanswered.most_common(_MOST_READERS)[1:]]
        async with asyncio.TaskGroup() as running:
            for name in own_reader:
                running.create_task(self._feed_some(partial(operator.eq, name), running))
            await self._feed_some(lambda model: model not in own_reader, running)

    async def _feed_some(self, reads_model: Callable[[str | None], bool], running: asyncio.TaskGroup) -> None:
        lines = self._lines()
        while taken := await self._disk.run(next_lines, lines, _READ_BYTES):
            for line in self._not_answered([line for line in taken if reads_model(line.model)]):
                while self._unsaved_bytes > _MOST_UNSAVED_BYTES:
                    await asyncio.sleep(_SAVE_EVERY_S / 10)
                try:
                    await self._start(line, running)
                except GatewayError as error:
                    self._record(line, results.not_run(self.batch.id, line, error), failed=True)
                await asyncio.sleep(0)  # so that the line reaches admission, and clients are served

    def _not_answered(self, lines: list[BatchLine]) -> list[BatchLine]:
        return [line for line in lines if line.number not in self._answered]

    async def _start(self, line: BatchLine, running: asyncio.TaskGroup) -> None:
        if line.error is not None:
            raise line.error
        gateway, tenant = self._gateway, await self._tenant()
        if gateway.is_unknown(line.model) and line.model not in self._looked_for:
            self._looked_for.add(line.model)
            await gateway.adapter_discovery.refresh()
        model = gateway.catalog.find(line.model, tenant)
        route = ROUTES[self.batch.endpoint.encode()]
        request = await gateway.parser.parse(route, line.body, gateway.listener.limits.parse_time_s)
        feeder, costs = self._feeder_of(model), self._costs_on(model)
        await feeder.take_turn(request, tenant, costs.line_units, self._settings().slowdown)
        task = running.create_task(self._answer(line, request, feeder))
        task.add_done_callback(lambda _: feeder.line_ended())

    async def _answer(self, line: BatchLine, request: Request, feeder: ModelFeeder) -> None:
        """A line that finds no room is sent again until the batch expires."""
        batch_id, failures, wait_s = self.batch.id, 0, _RETRY_S
        while True:
            try:
                exchange = await feeder.send(
                    request,
                    await self._tenant(),
                    results.request_id(batch_id, line),
                    self._costs_on(feeder.model),
                )
            except GatewayError as error:
                self._record(line, results.not_run(batch_id, line, error), failed=True)
                return
            status, refusal = exchange.status, exchange.error
            found_no_room = status == 429 or (
                refusal is not None and refusal.is_temporary and refusal.code != "adapter_unavailable"
            )
            failures += not found_no_room
            if not found_no_room and (status < 500 or failures >= _MOST_FAILURES):
                result = results.answered(batch_id, line, status, exchange.whole or b"")
                self._record(line, result, failed=status != 200)
                return
            await asyncio.sleep(max(wait_s, (refusal and refusal.retry_after_s) or 0.0))
            wait_s = min(2 * wait_s, _LONGEST_RETRY_S)
            while not (feeder.is_ready or feeder.is_retired):
                await asyncio.sleep(_RETRY_S)

    async def _tenant(self) -> Tenant:
        """While the config lacks its tenant, a batch waits."""
        while (tenant := self._gateway.tenants.current.get(self._tenant_name)) is None:
            await asyncio.sleep(_RETRY_S)
        return tenant

    def _costs_on(self, model: Model) -> LineCosts:
        return self._costs.get(model) or self._costs.setdefault(model, LineCosts(model))

    def _record(self, line: BatchLine, result: bytes, failed: bool) -> None:
        self._unsaved[failed].append(result)
        self._unsaved_bytes += len(result)
        self._answered.add(line.number)
        self._unanswered[line.model] -= line.error is None

    async def _save(self) -> bool:
        """Says whether a client has asked to cancel the batch."""
        unsaved, self._unsaved, self._unsaved_bytes = self._unsaved, ([], []), 0
        return await asyncio.shield(self._disk.run(self._write, unsaved))

    # The rest runs in the disk's thread.

    def _lines(self) -> Generator[BatchLine, None, None]:
        path = self._folder.data_path(self.batch.input_file_id)
        return read_lines(path, self.batch.endpoint, self._gateway.listener.limits.body_bytes)

    def _open(self) -> bool:
        """False if the batch fails as a whole."""
        batch = self.batch
        for of_errors in (False, True):
            self._files.append(ResultFile(self._folder.data_path(batch.result_file_id(of_errors))))
            self._answered |= self._files[-1].answered
        try:
            self._folder.file(batch.input_file_id)
            summary = summarise(self._lines(), self._answered)
        except GatewayError as error:
            batch.errors = _errors(error, None)
            return False
        if not summary.valid:
            batch.errors = _no_valid_line(summary)
            return False
        self._unanswered, batch.request_counts.total = summary.unanswered, summary.total
        batch.status, batch.in_progress_at = "in_progress", batch.in_progress_at or int(time.time())
        self._folder.save_batch(batch)
        return True

    def _write(self, unsaved: tuple[list[bytes], list[bytes]]) -> bool:
        batch, counts = self.batch, self.batch.request_counts
        for file, lines in zip(self._files, unsaved, strict=False):
            file.append(lines)
        if len(self._files) == 2 and (counts.completed, counts.failed) != (now := self._counts()):
            counts.completed, counts.failed = now
            self._folder.save_batch(batch)
        batch.cancelling_at = self._folder.cancelled_at(batch.id)
        return batch.cancelling_at is not None

    def _counts(self) -> tuple[int, int]:
        return self._files[0].count, self._files[1].count

    def _finish(self, status: str) -> None:
        """After a crash at any point, the next run finishes it."""
        batch, now = self.batch, int(time.time())
        if status == "expired" and batch.request_counts.total == self._files[0].count:
            status = "completed"
        lines = self._lines()
        while status == "expired" and (taken := next_lines(lines, _READ_BYTES)):
            late = self._not_answered(taken)
            self._files[1].append([results.not_run(batch.id, line, line.error or _EXPIRED) for line in late])
        batch.request_counts.completed, batch.request_counts.failed = self._counts()
        batch.output_file_id, batch.error_file_id = (
            self._publish(of_errors, now) for of_errors in (False, True)
        )
        batch.status, batch.finalizing_at = status, None if status == "failed" else now
        setattr(batch, f"{status}_at", now)
        self._folder.save_batch(batch)
        self._folder.mark_finished(batch.id)

    def _publish(self, of_errors: bool, now: int) -> str | None:
        file, file_id = self._files[of_errors], self.batch.result_file_id(of_errors)
        if not file.count:
            self._folder.data_path(file_id).unlink(missing_ok=True)
            return None
        keep_s = int(min(self._settings().keep_s, self.batch.output_keep_s or self._settings().keep_s))
        name = f"{self.batch.id}_{'error' if of_errors else 'output'}.jsonl"
        self._folder.save_file(FileRecord(file_id, file.size_bytes, now, now + keep_s, name, "batch_output"))
        return file_id

    def _close(self) -> None:
        for file in self._files:
            file.close()


def _no_valid_line(summary: InputSummary) -> dict[str, object]:
    line = summary.first_error
    if line is None or line.error is None:
        return _errors(GatewayError(400, "empty_file", "The file has no request."), None)
    message = (
        f"No line is a request, and each needs a line of its own. Line {line.number}: {line.error.message}"
    )
    return _errors(GatewayError(400, line.error.code, message), line.number)


def _errors(error: GatewayError, line: int | None) -> dict[str, object]:
    return {
        "object": "list",
        "data": [{"code": error.code, "message": error.message, "line": line, "param": None}],
    }

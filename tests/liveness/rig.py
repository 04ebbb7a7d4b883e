"""The real monitor on a fake clock, over replicas whose replies a test sets."""

from dataclasses import dataclass, field

from fleet.endpoint import Endpoint
from fleet.journal import Journal
from fleet.known_answer import KnownAnswer
from fleet.pool import Pool
from fleet.replica import Replica, State, Work
from fleet.state_store import StateStore
from liveness.detection.known_answers import PROMPTS
from liveness.health_state import ProbeOutcome
from liveness.monitor import TICK_S, HealthMonitor
from liveness.probes.schedule import GET_TIMEOUT_S, ProbeKind, probe_timeout_s
from liveness.settings import LivenessSettings


def answers_of(weights):
    return tuple(KnownAnswer((f"{weights} on {prompt}",), (-0.05,)) for prompt in PROMPTS)


GARBAGE = tuple(KnownAnswer(("!",) * 4, (-0.1,) * 4) for _ in PROMPTS)


@dataclass
class FakeReplica:
    probe: ProbeOutcome = ProbeOutcome.ANSWERED
    health: ProbeOutcome = ProbeOutcome.ANSWERED
    answers: tuple = answers_of("first")
    streaming: bool = False
    rising: dict = field(default_factory=lambda: {0: False})  # by rank
    generated: int = 0  # tokens, by each engine, besides that rise
    hung_rank: int | None = None
    loses_scrapes: bool = False


class Rig:
    def __init__(self, replicas=1, manages=True, store=None, start_up_s=20.0, **settings):
        self.now, self.start_up_s = 1000.0, start_up_s
        self.store = store or StateStore()
        self.pool = Pool("m", Endpoint("m"), Journal(lambda: self.now))
        self.monitor = HealthMonitor(
            self.pool, LivenessSettings(**settings), self.store, self, manages, float
        )
        self.pool.watchers.append(self.monitor.on_replica_change)
        self.fakes, self.asked, self.kills = {}, [], []
        self.after_restart = FakeReplica  # what a restarted replica is like
        self._open, self._timers = [], []
        self.replicas = [self.add(f"r{n}") for n in range(replicas)]
        self.replica = self.replicas[0]
        self.fake = self.fakes[self.replica]
        self.run(1)

    def add(self, name, version="1", **fake):
        replica = Replica(name, "", version, self.now)
        self.fakes[replica] = FakeReplica(**fake)
        self.pool.add(replica, "started")
        return replica

    def send(self, replica, prompt_tokens):
        work = Work(prompt_tokens, 1, 1.0, self.now)
        replica.work[work] = None
        replica.inflight += 1

    def empty(self, replica):
        replica.work.clear()
        replica.inflight = 0

    def hang(self, *replicas, health=ProbeOutcome.ANSWERED, probe=ProbeOutcome.SILENT):
        for replica in replicas or [self.replica]:
            fake = self.fakes[replica]
            fake.probe, fake.health, fake.streaming = probe, health, False

    def heal(self, *replicas):
        self.hang(*replicas, probe=ProbeOutcome.ANSWERED)

    def exit(self, replica):
        replica.exit = "exited with status 1"
        self.pool.move(replica, State.DOWN, "its process ended", self.now)

    def run(self, seconds, until=lambda: False):
        """Returns how long it ran."""
        began = self.now
        while self.now < began + seconds and not until():
            self.now += TICK_S
            for timer in [timer for timer in self._timers if timer[0] <= self.now]:
                self._timers.remove(timer)
                timer[1]()
            for replica, fake in self.fakes.items():
                if fake.streaming:
                    replica.last_life = self.now
            self.monitor.tick(self.now)
            for _ in range(4):
                asked, self._open = self._open, []
                self._open += [kind for kind in asked if not self._reply(*kind)]
        return self.now - began

    def stall(self, seconds):
        self.now += seconds
        self.monitor.stalled(seconds, self.now)

    def until(self, state, replica=None, within_s=600):
        replica = replica or self.replica
        took_s = self.run(within_s, lambda: replica.state is state)
        assert replica.state is state, f"it is {replica.state}: {replica.reason}"
        return took_s

    def events(self, kind, **evidence):
        recent = self.pool.journal.recent
        return [e for e in recent if e.kind == kind and evidence.items() <= e.evidence.items()]

    def send_probe(self, replica, health, kind, dp_rank):
        self.asked.append(kind)
        glance = kind in (ProbeKind.PING, ProbeKind.SCRAPE)
        deadline = self.now + (GET_TIMEOUT_S if glance else probe_timeout_s(health))
        self._open.append((replica, health, kind, dp_rank, deadline))

    def kill(self, replica, order):
        self.kills.append((replica.id, order))
        self.empty(replica)
        if order.remove:
            self.pool.remove(replica, order.reason, self.now)
        elif replica.state is State.RESTARTING:
            self._timers.append((self.now + order.backoff_s, lambda: self._revive(replica)))

    def _revive(self, replica):
        self.fakes[replica] = FakeReplica(ProbeOutcome.REFUSED, ProbeOutcome.REFUSED)
        self.pool.renew(replica, "", "restarted", self.now)
        self._timers.append(
            (self.now + self.start_up_s, lambda: self.fakes.update({replica: self.after_restart()}))
        )

    def _reply(self, replica, health, kind, dp_rank, deadline):
        fake = self.fakes[replica]
        outcome = fake.health if kind in (ProbeKind.PING, ProbeKind.SCRAPE) else fake.probe
        is_lost = kind is ProbeKind.SCRAPE and fake.loses_scrapes
        if is_lost or (dp_rank is not None and dp_rank == fake.hung_rank):
            outcome = ProbeOutcome.SILENT
        if outcome is ProbeOutcome.SILENT and self.now < deadline:
            return False
        kind.end(health, dp_rank)
        answered = outcome is ProbeOutcome.ANSWERED
        if kind is ProbeKind.PING:
            health.record_ping(outcome, self.now)
        elif kind is ProbeKind.RANK_PROBE:
            replica.saw_life(self.now if answered else 0.0, dp_rank)
        elif kind is not ProbeKind.SCRAPE:
            health.record_probe(replica, outcome, self.now, outcome.name, dp_rank)
        if answered and kind in (ProbeKind.SCRAPE, ProbeKind.SURVEY):
            progress = {
                name: {b"vllm:generation_tokens_total": fake.generated + self.now * rises}
                for name, rises in fake.rising.items()
            }
            health.record_scrape(replica, progress, self.now)
        if answered and kind is ProbeKind.CHECK:
            self.monitor.record_answers(replica, health, [fake.answers], self.now)
        if answered and kind is ProbeKind.SURVEY:
            replica.traits.prefill_tokens_per_s, health.survey_at = 20_000.0, float("inf")
        self.monitor.review(replica, self.now)
        return True

"""Histories of real workers and clients, whose frames are delayed, lost and repeated."""

import math
import sys
from functools import partial
from types import MappingProxyType

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule

from tests.model.channel import Channel
from tests.model.choices import one_of
from tests.model.cluster import LAYOUTS, Cluster
from tests.model.keyed import Keyed
from tests.model.versions import Versions
from tests.model.world import PUSHED, READ, SLICED, World

TRAFFIC = {
    "keyed": Keyed,
    "channel": Channel,
    "versions": Versions,
    "from any": partial(Keyed, src="{}:*"),
    "to any": partial(Keyed, to="{}:*"),
}
KINDS = ["keyed", "channel", "versions", "keyed", "channel", "from any", "to any"]
CALM_SECONDS = 1.6  # for every redial, grace and withdrawal to run its course
ANY_TASK_SECONDS = 3.0  # the further grace of a value that was sent to "job:*"
# How many turns and frames follow an action, before the next one cuts in.
PACES = [math.inf, 0, 1, 2, 3, 5, 8, 12, 18, 27, 40]
NAMES = [0, 0, 0, 1]  # most calls contend for one


SENDS = one_of(
    name=NAMES,
    nbytes=[PUSHED, READ, PUSHED, READ, SLICED],
    mode=["copy", "lend", "copy", "give"],
    ttl=[None, None, None, 0.05],
    timeout=[None, None, 0.03],
    pace=PACES,
)
RECEIVES = one_of(
    name=NAMES, out=[None, None, None, PUSHED, READ], timeout=[None, None, 0.03], pace=PACES
)


class WorkerMachine(RuleBasedStateMachine):
    cluster = None
    fixed = MappingProxyType({})  # parts of the setup that are not left to chance

    @initialize(
        setup=one_of(
            layout=[*LAYOUTS, "two workers", "two daemons"],
            first=KINDS,
            second=KINDS,
            diallers=["a", "b", "ab"],
            memory=[None, None, SLICED + READ],
            transport=["grpc", "shm"],
            writes_wait=[False, True],
        ),
        seed=st.integers(0, 2**16),
    )
    def start(self, setup, seed):
        setup = setup._replace(**self.fixed)
        self.world = World(seed, setup.writes_wait)
        self.cluster = Cluster(
            self.world, setup.layout, setup.diallers, setup.memory, setup.transport
        )
        kinds = {"x": setup.first, "y": setup.second}
        self.traffic = [TRAFFIC[kind](self.cluster, name) for name, kind in kinds.items()]
        self.calm_seconds = CALM_SECONDS + (ANY_TASK_SECONDS if "to any" in kinds.values() else 0)

    @rule(it=SENDS)
    def send(self, it):
        self.traffic[it.name].send(it.nbytes, it.mode, it.ttl, it.timeout)
        self.world.run(it.pace)

    @rule(it=RECEIVES)
    def receive(self, it):
        self.traffic[it.name].receive(it.out, it.timeout)
        self.world.run(it.pace)

    @rule(sent=SENDS, it=RECEIVES)
    def send_and_receive(self, sent, it):
        self.traffic[it.name].send(sent.nbytes, sent.mode, sent.ttl, sent.timeout)
        self.receive(it)

    @rule(
        it=one_of(
            nbytes=[PUSHED, READ, SLICED],
            mode=["copy", "lend", "lend"],
            until=[math.inf, math.inf, math.inf, *PACES[3:]],
            mishap=["cut", "cut", "timeout", "timeout", "cancel the send", "cancel the receive"],
            pace=PACES,
        )
    )
    def interrupt_a_transfer(self, it):
        """Part of the way, or just as its receiver has the value and its sender does not know."""
        traffic, cluster = self.traffic[0], self.cluster
        sending = traffic.send(it.nbytes, it.mode, None, 0.001 if it.mishap == "timeout" else None)
        receiving = traffic.receive(None, None)
        receipts = traffic.receipts
        self.world.run(it.until, stop=lambda: traffic.receipts > receipts)
        if it.mishap == "cut":
            self._cut([end for end in self.world.network.ends if end.in_flight])
        elif it.mishap == "timeout":
            self.world.ring_next_timer(0.001)
        elif (call := sending if it.mishap == "cancel the send" else receiving) in cluster.calls:
            call.cancel()
        self.world.run(it.pace)

    @rule(it=one_of(name=NAMES, which=range(5), pace=PACES))
    def flush_or_end(self, it):
        self.traffic[it.name].act(it.which)
        self.world.run(it.pace)

    @rule(it=one_of(which=[-1, -2, 0, 1], pace=PACES))
    def cancel(self, it):
        if calls := self.cluster.calls:
            calls[it.which % len(calls)].cancel()
        self.world.run(it.pace)

    def _cut(self, ends):
        if ends:
            self.cluster.upset(cut=True)
            self.world.network.cut(self.world.random.choice(ends), self.world.random)

    @rule(it=one_of(redials=[True, False], pace=PACES))
    def cut(self, it):
        self._cut(self.world.network.ends)
        if it.redials:
            self.world.wait(0.015)
            self.world.ring_next_timer(0.01)
        self.world.run(it.pace)

    @rule(it=one_of(seconds=[0.04, 0.1, 0.6, 1.0], stalled=[0, 0.5, 1], pace=PACES))
    def wait(self, it):
        stalled = [e for e in self.world.network.ends if self.world.random.random() < it.stalled]
        self.cluster.upset(stall=bool(stalled))
        self.world.wait(it.seconds, stalled)
        self.cluster.check_deadlines()
        self.world.run(it.pace)

    @rule(pace=st.sampled_from(PACES))
    def race_a_timer(self, pace):
        self.cluster.upset(stall=True)
        self.world.ring_next_timer(0.1)
        self.world.run(pace)

    @rule(it=one_of(role=range(4), how=["kill"] * 3 + ["close", "abandon"], pace=PACES))
    def restart(self, it):
        cluster = self.cluster
        process = cluster.processes[cluster.roles[it.role]]
        is_quiet = not (cluster.had_cut or cluster.had_death)
        if it.how == "abandon":
            self.world.run()
        doomed = [call for call in cluster.calls if process.name in call.depends_on]
        if process.is_alive:
            is_clean = it.how == "close" and process.is_up
            if is_clean:
                cluster.stop(process)
            for traffic in self.traffic:
                traffic.on_death(process, is_clean=is_clean and is_quiet)
            cluster.kill(process)
        if it.how != "abandon":
            cluster.start_all()
        elif is_quiet:
            self.world.wait(1.0)
            assert not set(doomed) & set(cluster.calls), "a call hangs on a dead peer"
        self.world.run(it.pace)

    @rule()
    def calm_down(self):
        cluster = self.cluster
        for _ in range(3):
            if not all(each.is_up for each in cluster.processes.values()):
                cluster.start_all()
                self.world.wait(0.3)
        self.world.wait(self.calm_seconds if cluster.had_cut or cluster.ever_lost_peers else 0.2)
        assert all(each.is_up for each in cluster.processes.values())
        cluster.check_deadlines()
        for traffic in self.traffic:
            traffic.check_at_rest()
        cluster.had_cut = cluster.had_stall = cluster.had_death = False

    def teardown(self):
        if self.cluster is None:
            return
        try:
            if sys.exception() is None:
                self._drain()
        finally:
            for process in self.cluster.processes.values():
                if process.is_alive:
                    self.cluster.kill(process)

    def _drain(self):
        cluster = self.cluster
        self.calm_down()
        for _ in range(200):
            if not [traffic for traffic in self.traffic if traffic.drain()]:
                break
            self.world.run()
        self.calm_down()
        for call in list(cluster.calls):
            assert call.what.startswith("receive"), f"{call.what} is pending for ever"
            call.cancel()
        for traffic in self.traffic:
            traffic.check_drained()
            for process in {cluster.sender: None, cluster.receiver: None}:
                cluster.ask(process, traffic.tidy)
        self.world.wait(0.01)
        assert not cluster.calls, "a call outlived its cancellation"
        for worker in cluster.workers:
            stats = cluster.ask(worker, lambda node: node.stats())
            assert not (stats.buffered_bytes or stats.waiters or stats.leases or stats.values), (
                stats
            )

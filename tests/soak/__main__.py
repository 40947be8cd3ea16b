"""Runs the soak, audits it and prints the counts."""

import asyncio
import json
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import click

from tests.soak import journal, resident, resources
from tests.soak.audit import Audit
from tests.soak.faults import inflict_faults
from tests.soak.fleet import Fleet
from tests.soak.ledger import Ledger
from tests.soak.plan import HANG_SECONDS, MEMBERS, STREAMS, VISITS

MOST_SHOWN = 30
VISIT_GAP_SECONDS = 3


class Soak:
    def __init__(self, folder):
        self.folder, self.faults, self.calm = folder, [], float("inf")
        self.samples, self.by_transport = defaultdict(list), Counter()
        self.resident, self._is_over = [], False

    async def run(self, fleet, seed, seconds):
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(len(fleet.seats)))
        async with asyncio.TaskGroup() as tasks:
            for seat in fleet.seats:
                tasks.create_task(seat.start())
        async with asyncio.TaskGroup() as tasks:
            sampling = tasks.create_task(self._sample(fleet))
            tasks.create_task(self._send_visitors(fleet))
            await inflict_faults(fleet, seed, seconds, self.faults)
            sampling.cancel()
            await self._until_all_flow()
            self._is_over = True
        await asyncio.gather(*(seat.ask("drain") for seat in fleet.actors))
        for received in await asyncio.gather(*(seat.ask("stop") for seat in fleet.actors)):
            self.by_transport.update(json.loads(received))
        for seat in fleet.actors:
            seat.tell("leave")
        await asyncio.gather(*(seat.process.succeeds() for seat in fleet.actors))
        for seat in fleet.seats:
            seat.process.signal(signal.SIGTERM)
        await asyncio.gather(*(seat.process.succeeds() for seat in fleet.seats))

    async def _until_all_flow(self):
        """The audit names the streams that do not."""
        self.calm = time.monotonic()
        ends = {path: path.stat().st_size for path in self.folder.glob("*.jsonl")}
        while time.monotonic() < self.calm + HANG_SECONDS:
            await asyncio.sleep(3)
            news = [each for path, end in ends.items() for each in journal.read(path, offset=end)]
            if not Ledger(news).silent_since(self.calm, STREAMS + VISITS):
                return

    async def _send_visitors(self, fleet):
        for number in count(1):
            await fleet.visit(number)
            if self._is_over:
                return
            await asyncio.sleep(VISIT_GAP_SECONDS)

    async def _sample(self, fleet):
        while True:
            self.resident.append(resident.measure(fleet.pids()))
            for seat in fleet.seats:
                if not seat.member.is_mortal:
                    self.samples[str(seat)].append(resources.measure(seat.process.popen.pid))
            await asyncio.sleep(0.5)

    def complaints_in_logs(self):
        return [
            f"log: {path.name}: {line}"
            for path in sorted(self.folder.glob("*.log"))
            for line in path.read_text().splitlines()
            if "Traceback" in line or " ERROR " in line
        ]

    def report(self, counts, fullest):
        rows = counts + Counter(f"fault: {fault.kind}" for fault in self.faults)
        rows["MiB checked"] = rows.pop("bytes checked", 0) >> 20
        rows.update(
            {f"MiB by {name}, in last lives": n >> 20 for name, n in self.by_transport.items()}
        )
        for name, number in sorted(rows.items()):
            print(f"{name:<72}{number:>10,}")
        print(f"\n{'early -> late':<18}" + "".join(f"{n:>16}" for n in resources.ALLOWANCES))
        for process, samples in self.samples.items():
            cells = [f"{a:.0f} -> {b:.0f}" for a, b in resources.early_and_late(samples).values()]
            print(f"{process:<18}" + "".join(f"{cell:>16}" for cell in cells))
        print(f"\n{'nearest its bound':<66}{'MiB':>8}{'bound':>8}")
        for group, (nbytes, bound, _) in sorted(fullest.items()):
            if group in MEMBERS or len(group.split()) == len(MEMBERS):
                print(f"{group:<66}{nbytes >> 20:>8,}{bound >> 20:>8,}")


@click.command()
@click.option("--minutes", type=click.FloatRange(0.1), default=10.0, help="Of faults.")
@click.option("--seed", type=int, default=lambda: random.randrange(10**6), help="For the faults.")
@click.option("--pace", type=click.FloatRange(2), default=5.0, help="Values a second a sender.")
@click.option("--keep", is_flag=True, help="Keep the journals and logs of a run that passes too.")
def main(minutes, seed, pace, keep):
    """Run eight workers under random faults, and account for every value."""
    soak, violations = Soak(Path(tempfile.mkdtemp(prefix="tensorex-soak-"))), []
    print(f"{minutes:g} minutes, seed {seed}, pace {pace:g}, in {soak.folder}\n", flush=True)
    began = time.monotonic()
    with Fleet(soak.folder, seed=seed, pace=pace) as fleet:
        try:
            asyncio.run(soak.run(fleet, seed, 60 * minutes))
        except* Exception as group:
            violations += [f"unfinished: {str(error)[-2000:]}" for error in group.exceptions]
    cores = (os.times().children_user + os.times().children_system) / (time.monotonic() - began)
    (soak.folder / "faults.json").write_text(json.dumps([vars(f) for f in soak.faults], indent=1))
    (soak.folder / "samples.json").write_text(json.dumps(soak.samples))
    (soak.folder / "resident.json").write_text(json.dumps(soak.resident))
    records = [record for path in soak.folder.glob("*.jsonl") for record in journal.read(path)]
    audit = Audit(records, soak.faults, STREAMS + VISITS, soak.calm)
    fullest = resident.fullest(soak.resident, records)
    violations += resident.excesses(fullest) + soak.complaints_in_logs() + audit.violations
    soak.report(audit.counts, fullest)
    if minutes >= resources.LEAST_MINUTES:
        violations += resources.leaks(soak.samples)
    else:
        print(f"Growth is judged only in runs of {resources.LEAST_MINUTES} minutes or more.")
    print("", *violations[:MOST_SHOWN], sep="\n")
    print(f"{len(violations)} violations, on {cores:.1f} cores")
    if not (violations or keep):
        shutil.rmtree(soak.folder)
    sys.exit(bool(violations))


if __name__ == "__main__":
    main()

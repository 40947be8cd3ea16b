"""Times the host's part of GPU transfers on the simulated GPU. It measures no GPU."""

import statistics

from tests.simulated.costs import pair

MIB = 1 << 20
SIZE = 256 * MIB
PCIE = 52e9  # bytes a second, as measured on an H200
LINKS = 9.5e9, 21.6e9, 50e9  # `tcp` and `cma` beside that GPU, and a NIC of 400 Gb/s


def median(route, transport, nbytes, rounds, rates=()):
    with pair(route, transport, rates) as ends:
        ends.transfer(nbytes, max(2, rounds // 8))
        return statistics.median(ends.transfer(nbytes, rounds))


def main():
    print("A lend into `out`, if device copies take no time")
    for route in ("workers", "daemons"):
        for transport, nbytes in (("cuda_ipc", SIZE), ("cma", MIB)):
            seconds = median(route, transport, nbytes, 400)
            print(f"{route}, {transport}, {nbytes // MIB} MiB: {seconds * 1e3:.2f} ms")
    print("\nStaging 256 MiB from GPU to GPU, if each stage only sleeps: share of the slowest")
    for link in LINKS:
        for slower in (1, 20):
            seconds = median("workers", "cma", SIZE, 5, (PCIE / slower, link / slower))
            share = SIZE / min(PCIE, link) * slower / seconds
            print(f"a link of {link / 1e9} GB/s, with every rate divided by {slower}: {share:.2f}")


if __name__ == "__main__":
    main()

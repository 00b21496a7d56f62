"""In tests/: `python -m soundness simulated 100000`, or `python -m soundness real 200`."""

import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

from . import language, run, simulate


def main(kind, count):
    is_real, ways, faults, agree = kind == "real", Counter(), 0, 0
    with ThreadPoolExecutor(10) if is_real else ProcessPoolExecutor() as pool:
        results = pool.map(run if is_real else simulate, range(count), chunksize=200)
        for seed, (how, fault) in enumerate(results):
            ways[how] += 1
            faults += bool(fault)
            simulated = simulate(seed)[0] if is_real else how
            agree += simulated == how
            if fault or simulated != how:
                print(f"seed {seed}: {how}, simulated as {simulated}. {fault}")
                print(language.generate(seed), flush=True)
    print(f"{count} programs {dict(ways)}, {faults} faults")
    if is_real:
        print(f"{agree} went exactly as simulated")
    return bool(faults)


sys.exit(main(sys.argv[1], int(sys.argv[2])) if len(sys.argv) == 3 else __doc__)

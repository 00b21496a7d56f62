"""No program that can finish is ended under the defaults, and every other one is explained."""

from . import language, real, simulated


def simulate(seed):
    """How it went, in the words of `real.watch`, and what is wrong with that, if anything."""
    program = language.generate(seed)
    verdict, had_spoken = simulated.watch(program)
    if not language.outcome(program).live_ranks:
        return "finished", f"HEALTHY JOB ENDED: {verdict}" if verdict else ""
    if not verdict:
        return "left", "it was never ended"
    how = "proven" if verdict.proven else "left"
    is_explained = verdict.cause != "unknown" and (had_spoken or verdict.proven)
    return how, "" if is_explained else "it was not explained"


def run(seed):
    """The same for real ranks, which must also get exactly as far as the interpreter says."""
    program = language.generate(seed)
    expected = language.outcome(program)
    how, positions, said = real.watch(program, expected)
    if not expected.live_ranks:
        return how, "" if how == "finished" else f"HEALTHY JOB ENDED\n{said}"
    if how in ("finished", "missed") or "[unknown]" in said:
        return how, f"it cannot finish, and that was not said\n{said}"
    # Once a rank has exited, gloo fails its peers where the interpreter has them wait.
    has_lost_a_rank = len(expected.live_ranks) < len(program.ranks)
    # A job may rightly be ended before a thread that nothing needs has had its pause.
    mains = [(rank, 0) for rank in range(len(program.ranks))]
    is_there = has_lost_a_rank or all(positions.get(main) == expected.at[main] for main in mains)
    return how, "" if is_there else f"it got to {positions}, not to {expected.at}\n{said}"

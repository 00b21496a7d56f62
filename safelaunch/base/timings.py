"""Every duration that safelaunch chooses for itself, in seconds.

The code reads them here at each use, so a test can change or scale them (tests/altered.py).
"""

# Watching.
TICK = 1.0  # between two looks at the ranks
HURRIED_TICK = 0.5  # while a proof may be near
FAILURE_TICK = 0.1  # once a rank has failed
SHORTEST_SAMPLE = 0.4  # CPU time is counted too coarsely for less
LONGEST_GAP = 3.0  # after a longer one we were stopped or starved, and saw nothing
PROBE_ANSWERS = 0.2  # a later answer still counts, at the next sample
RECORDER_ANSWERS = 0.4
DEBUGGER_ANSWERS = 0.3
STACKS_ARRIVE = 2.0  # from py-spy, or from a recorder's dump with its frames
SOURCE_ANSWERS = 5.0  # /proc, and any other source of evidence; after that it is unknown
FILE_ANSWERS = 1.0  # a read that we can do without, perhaps from a hung mount
HUNG_MOUNT_RESTS = 60.0
CLOCKS_DIFFER = 2.0  # between this host's and a file server's
POLL = 0.02  # between two checks of something that no event announces

# Judging.
EXPLAIN_AFTER = 30.0
STILL_FOR_PROOF = 5.0  # without a change in any rank
PROOF_HOLDS = 1.4  # the part of that in which the proof must stand
BURSTS_AVERAGED = 30.0
FAILURE_SETTLES = 0.4  # for news of the rank that failed first
FAILURE_SETTLES_WITHOUT_ORIGIN = 2.0
EXIT_NOTICED_LATE = 1.0  # news of an exit may trail the connection that it broke
EXIT_FOLLOWS_CLOSE = 2.0  # an exit this soon after its probe fell silent is dated from then
PARENT_FOLLOWS = 60.0  # a parent that fails later than this after its rank fails by itself
LONGEST_BACK_OFF = 90.0  # between two of torch's attempts to connect
BACK_OFF_SLACK = 3.0

# Signals and endings.
WITNESS_HEARS = 0.15  # a signal that the guard has told of, if it was sent to all
GUARD_TELLS = 1.0  # of a signal that came some other way first
SIGNAL_ECHOES = 4.0  # between Slurm's signal here and the leader's word of it
SECOND_CTRL_C_ACTS = 1.0
TERM_AFTER_FAILURE = 5.0  # from SIGTERM to SIGKILL
TERM_AFTER_STALL = 1.0
JUST_WRITTEN = 3.0  # a file this new is still being saved
LEFTOVERS_MAY_IDLE = 5.0
SRUN_CANCELS = 2.0
UNKILLABLE_AFTER = 3.0
SLOW_READER = 5.0  # for which a reader of our output may take nothing, after a failure
LINE_COMPLETES = 0.1  # before a prompt or a progress bar is shown without its newline
CHECKPOINT_SEARCH = 3.0
REPORT_WRITTEN = 20.0

# The rendezvous, and the link between supervisors.
CONNECT = 1.5  # above the first retransmission of a lost SYN
DIAL = 2.0  # the same, with the name's look-up
DIAL_AFTER = 2.0  # of waiting in a rendezvous; then we try its address ourselves
DIAL_EVERY = 10.0
LONGEST_REDIAL = 3.0
HANDSHAKE = 5.0
STRANGER_MAY_STAY = 10.0
INVITATION_WRITTEN = 5.0
PEERS_LINK = 2.0  # for which a supervisor whose ranks end at once waits for the others
FIRST_PEER_LINKS = 8.0  # then the ranks start without a link
NEXT_PEER_LINKS = 30.0
NEGOTIATION = 120.0
PEER_STALE = 2.5  # of silence
PEER_LOST = 6.0
LINK_DEAD = 10.0
PEERS_DESCRIBE = 4.0
PEERS_END = 10.0  # beyond the time that their ranks are given
LEADER_DECIDES = 5.0  # between its request for the last stacks and its order to end
LEADER_REPORTS = 15.0  # beyond --grace
LEADER_READS = 2.0
SRUN_QUEUES = 4.0  # for resources that another step holds
SRUN_EXITS = 5.0

# Commands that start no job.
PROGRAM_ANSWERS = 5.0  # squeue and its like
NVIDIA_SMI_ANSWERS = 15.0
PYTHON_ANSWERS = 20.0
JOB_IDENTIFIES = 0.6
JOB_DESCRIBES = 3.0
TRIAL_STARTS = 90.0  # until its first line of output
TRIAL_STEPS = 20.0  # and between two lines
TRIAL_JOB = 120.0
OTHERS_TRIAL = 400.0  # for which we wait while another supervisor tests this node's GPUs

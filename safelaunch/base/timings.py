"""Every duration that safelaunch chooses for itself, in seconds.

The code reads them here at each use, so a test can change or scale them (tests/support/altered.py).
"""

# Watching. The looks come faster once a rank has failed, and slower while the job stands still.
TICK, FAILURE_TICK, DOZING_TICK = 1.0, 0.1, 2.0
SHORTEST_SAMPLE = 0.4  # CPU time is counted too coarsely for less.
LONGEST_GAP = 3.0  # After a longer one we were stopped or starved, and saw nothing.
PROBE_ANSWERS, RECORDER_ANSWERS = 0.2, 0.4  # A later answer still counts, at the next sample.
DEBUGGER_ANSWERS, STACKS_ARRIVE, HISTORY_ARRIVES = 0.3, 2.0, 2.5
INSPECTION_ANSWERS = 1.0  # A busy rank is watched for a quarter of this.
SCRIPT_IS_READ = 3.0  # After this, a report goes without the text of its lines.
SOURCE_ANSWERS = 5.0  # After this, what a source of evidence would have added is unknown.
FILE_ANSWERS = 1.0  # This is for reads that we can do without.
LOG_OPENS = 3.0  # Then safelaunch.log goes into a temporary folder.
CLOCKS_DIFFER = 2.0  # A file server's clock may be this far ahead of ours.
NVML_ANSWERS, NVML_KNOWN_FOR = 0.3, 5.0  # A later answer still counts, until it is this old.
STILL_FOR_WATCH = 2.0  # Then a rank's probe counts the bytes on its sockets.
STILL_FOR_DUMP = 1.2  # A rank stands in one place for this long before its recorder is read.
STILL_FOR_DUMP_BESIDE_WORK = 5.0  # The same, if its GPU shows work.
LONGEST_BETWEEN_DUMPS = 30.0
POLL_INTERVAL = 0.02  # What no event announces is checked this often.

# Ending.
USUAL_STALL = 1800.0  # This is the least that `--stall-timeout auto` means.
TORCH_RAISES = 10.0  # torch may take this long to act on its own timeout.
STILL_FOR_CONTRADICTION = 4.0
BURSTS_AVERAGED = 30.0
WORK_IN_A_POLL = 0.0002  # A loop that uses more CPU for each poll of a Work computes.
SETTING_UP, STARTING_UP = 15.0, 120.0  # After importing Lightning, and in all. Then there is work.
LONGEST_BACK_OFF, BACK_OFF_SLACK = 90.0, 3.0  # torch naps between its attempts to connect.

# Explaining.
EXPLAIN_A_CYCLE, EXPLAIN_AFTER, NOTE_AFTER = 5.0, 30.0, 300.0
NO_PROGRESS = 10.0  # `status` says that a busy rank gets nowhere after this long.
RECOVERY_HOLDS = 3.0  # A job works for this long before it is said to have recovered.
FAILURE_SETTLES, FAILURE_SETTLES_WITHOUT_ORIGIN = 0.4, 2.0  # We wait for news of the first to fail.
EXIT_NOTICED_LATE = 1.0  # News of an exit may trail the connection that it broke.
EXIT_FOLLOWS_CLOSE = 2.0  # An exit this soon after its probe fell silent is dated from then.
DEATH_FOLLOWS_TIMEOUT = 15.0  # A rank that fails this soon after a deadlock has died of it.
DEATH_FOLLOWS_KILL = 30.0  # A rank that the kernel kills for memory may take this long to go.
XID_PRECEDES = 60.0  # A rank may go on for this long after its GPU has failed.
PARENT_FOLLOWS = 60.0  # A parent that fails later than this after its rank fails by itself.

# The pace.
RECENT_PACE, LONG_PACE = 30.0, 600.0  # Ranks that hold a job back for the second get a note.
SHORTEST_PACE = 5.0  # Shares of time are shown only once they cover this long.
PACE_TOLD_EVERY = 60.0
NVML_WHILE_TRAINING = 3.0
TICKS_VARY_BY = 0.3  # Even ones could fall on the same part of every step.

# Signals and endings.
WITNESS_HEARS, GUARD_TELLS = 0.15, 1.0  # Each is awaited once the other has had a signal.
SIGNAL_ECHOES = 4.0  # The leader's word of Slurm's signal may come this long after the signal.
CTRL_C_IS_PASSED_ON = 0.5  # A wrapper may take this long to repeat a Ctrl-C that we also got.
SECOND_CTRL_C_ACTS = 1.0
TERM_AFTER_FAILURE, TERM_AFTER_STALL = 5.0, 1.0  # Then SIGKILL follows.
JUST_WRITTEN = 3.0  # A file this new is still being saved.
LEFTOVERS_MAY_IDLE = 5.0
LEFTOVERS_MAY_COMPUTE = 300.0
KILLED_EXITS = 3.0  # A process is usually gone this soon after SIGKILL.
MEMORY_IS_RELEASED = 60.0  # Pinned memory can take far longer, and a restart needs it.
SLOW_READER = 5.0  # After a failure, a reader of our output may take nothing for this long.
LINE_COMPLETES = 0.1  # Then a prompt or a progress bar is shown without its newline.
STILL_AT_SIGNAL = 2.0  # A signal that finds a rank still for this long has its stacks kept.
LEADER_VANISHES, ORPHANS_GATHER = 1.5, 3.0  # Slurm kills the batch step just after its SIGTERM.
COMMENT_DELAYS_REQUEUE = 3.0  # Slurm may take no comment for a job that has lost a node.
NOTICE_TAKES, NOTICES_AT_EXIT = 60.0, 8.0  # for each notification, and for all that are unsent
ENDS_AFTER_SIGNAL = 5.0  # Then its owner is told, since SIGKILL may leave no later chance.
SLURM_ASKED_EVERY = 5.0  # whether a silent node is down
CHECKPOINT_SEARCH = 3.0
REPORT_WRITTEN = 20.0

# The rendezvous, and the link between supervisors.
CONNECT, DIAL = 1.5, 2.0  # A lost SYN is sent again within the first; the second adds a look-up.
DIAL_AFTER, DIAL_EVERY = 2.0, 10.0  # We try the address at which a rank has been waiting.
LONGEST_REDIAL, HANDSHAKE, STRANGER_MAY_STAY, INVITATION_WRITTEN = 3.0, 5.0, 10.0, 5.0
PEERS_LINK = 2.0  # A supervisor whose ranks end at once still waits this long for the others.
FIRST_PEER_LINKS, NEXT_PEER_LINKS, NEGOTIATION = 8.0, 30.0, 120.0  # Then the ranks start anyway.
FIRST_PEER_NAMES_MASTER = 60.0  # where nothing else can, so that the ranks would most likely fail
PEER_STALE, PEER_LOST, LINK_DEAD = 2.5, 6.0, 10.0  # Each is a length of silence.
NETWORK_RETURNS = 120.0  # Once its ranks have ended, a supervisor waits so long for a cut link.
PEERS_DESCRIBE, PEERS_END = 5.0, 10.0  # The second comes on top of what their ranks are given.
LEADER_READS, LEADER_REPORTS = 2.0, 15.0  # The last comes on top of --grace.
SRUN_QUEUES, SRUN_CANCELS, SRUN_EXITS = 4.0, 2.0, 5.0
SRUN_RETRIES = 600.0  # A controller that is slow, or is being restarted, is given this long.

# Other programs, `status` and `doctor`.
PROGRAM_ANSWERS, NVIDIA_SMI_ANSWERS, PYTHON_ANSWERS = 5.0, 15.0, 20.0
WATCH_RESTS = 2  # times as long as its last look took
JOB_IDENTIFIES, JOB_DESCRIBES, STEP_ANSWERS = 0.6, 3.0, 30.0
TRIAL_STARTS, TRIAL_STEPS, TRIAL_JOB = 90.0, 20.0, 120.0  # A step is the time between two lines.
OTHERS_TRIAL = 400.0  # We wait this long while another supervisor tests this node's GPUs.
TRIALS_ERROR_HOLDS = (
    86400.0  # A trial that ended in an error is not repeated at launch for this long.
)

# Slurm's time limit, under --requeue.
TIME_LEFT_ASKED_EVERY = 30.0
TIME_LIMIT_MARGIN = 30.0  # The ranks are asked to stop this long, plus --grace, before the limit.
LAST_MOMENT_TO_REQUEUE = 5.0  # before the limit, even if the ranks are still saving
USER_SIGNAL_HOLDS = 900.0  # This long after SIGUSR1 or SIGUSR2, the script may be saving by itself.
SAVE_PAUSES = 0.5  # A rank that has had no checkpoint open for this long has finished saving.

"""Every duration that safelaunch chooses for itself, in seconds unless a comment says otherwise.

The code reads them here at each use, so a test can change or scale them (tests/support/altered.py).

The comments use these terms. A supervisor is one safelaunch process that watches ranks, and the
guard is its parent. The leader is the supervisor that decides for the job, and a peer is any other;
the link is the connection between them. The probe is our code inside each rank. A sample is one
routine reading of the ranks, and an inspection is a detailed reading that is made for a report.
"""

# ---- Sampling the ranks.

# The usual time between two samples. It is also the general short wait, as before a retry.
TICK = 1.0
# The time between samples once a rank has failed, so that the rest are ended promptly.
FAILURE_TICK = 0.1
# The time between samples once the job has shown no sign of life for EXPLAIN_A_CYCLE.
IDLE_TICK = 2.0
# The least time between two samples. CPU time is counted too coarsely for a shorter one.
SHORTEST_SAMPLE = 0.4
# The longest gap that the loop's clock counts in full. After a longer one, the supervisor must have
# been stopped or starved, and saw nothing of the ranks.
LONGEST_GAP = 3.0
# How long a sample waits for the probes, and for their Flight Recorder data. These can be short,
# since a later answer still counts at the next sample.
PROBE_ANSWERS = 0.2
RECORDER_ANSWERS = 0.4
# How long to wait for the probes' stacks when checking whether a rank is in a debugger.
DEBUGGER_ANSWERS = 0.3
# The timeout for py-spy to read one process's stacks.
STACKS_ARRIVE = 2.0
# How long an inspection waits for the ranks' past collectives and their stacks.
HISTORY_ARRIVES = 2.5
# How long an inspection waits for a rank's variables. A busy rank is watched for a quarter of this.
INSPECTION_ANSWERS = 1.0
# The timeout for reading the user's source files. After it, the report quotes no source lines.
SCRIPT_IS_READ = 3.0
# The timeout for a source of evidence, such as /proc. After it, that evidence counts as unknown.
SOURCE_ANSWERS = 5.0
# The timeout for a read or write that we can do without, so that a hung mount costs little time.
FILE_ANSWERS = 1.0
# The timeout for opening safelaunch.log. After it, the log goes into a temporary folder.
LOG_OPENS = 3.0
# The margin when a file's time is compared with ours, since a file server's clock may differ.
CLOCKS_DIFFER = 2.0
# How long a sample waits for NVML. A later reading still counts, until it is NVML_KNOWN_FOR old.
NVML_ANSWERS = 0.3
NVML_KNOWN_FOR = 5.0
# How long a rank must be idle before its probe starts to count the bytes on its sockets.
IDLE_BEFORE_COUNTING_BYTES = 2.0
# How long a rank must stay at one line before its Flight Recorder is read. The second applies if
# its GPU shows work. That work may be another job's, so it only delays the reading.
STILL_FOR_DUMP = 1.2
STILL_FOR_DUMP_BESIDE_WORK = 5.0
# The longest time between two readings of a stuck rank's Flight Recorder. It is read again because
# calls may finish, and other threads may issue more.
LONGEST_BETWEEN_DUMPS = 30.0
# The time between checks of a condition that can change without any event.
POLL_INTERVAL = 0.02

# ---- Deciding whether to end a job.

# The least that `--stall-timeout auto` means.
LEAST_AUTO_STALL_TIMEOUT = 1800.0
# How long torch may take to act on its own timeout. The automatic stall timeout allows for this, so
# that torch's error comes first: the script may catch that error and go on.
TORCH_RAISES = 10.0
# How long a job must show no sign of life before a proven deadlock ends it.
IDLE_BEFORE_PROVEN_DEADLOCK = 4.0
# The window over which CPU time and I/O are averaged, so that work in bursts counts as work.
BURSTS_AVERAGED = 30.0
# The most CPU time for each poll of a torch Work in a loop that only waits. More means it computes.
WORK_IN_A_POLL = 0.0002
# A job whose Trainer wants other devices or nodes is refused only while it has no work to lose:
# within SETTING_UP of importing Lightning, and within STARTING_UP of its start.
SETTING_UP = 15.0
STARTING_UP = 120.0
# The longest that torch sleeps between attempts to connect to the rendezvous, and a margin on top.
# A rank that may be in such a sleep is not treated as stalled.
LONGEST_BACK_OFF = 90.0
BACK_OFF_SLACK = 3.0

# ---- Explaining.

# How long a job shows no sign of life before a warning explains the stall. The first applies if
# every rank waits for another, which is likely a deadlock, and the second otherwise.
EXPLAIN_A_CYCLE = 5.0
EXPLAIN_AFTER = 30.0
# How long a busy job makes no progress, or its ranks do not communicate, before a note says so.
NOTE_AFTER = 300.0
# How long a rank must make no progress before `status`, or the report at a signal, mentions it.
NO_PROGRESS = 10.0
# How long a job must work before it is said to have recovered. Ranks are also briefly active when
# torch's timeout or a driver is ending them.
RECOVERY_HOLDS = 3.0
# After a failure, how long to wait for news of the rank that failed first. The second applies while
# no rank is known to have failed by itself, and not because of another.
FAILURE_SETTLES = 0.4
FAILURE_SETTLES_WITHOUT_ORIGIN = 2.0
# The margin when failures are put in order. A rank's exit may be noticed this long after the
# connection error that it caused in another rank.
EXIT_NOTICED_LATE = 1.0
# If a rank's exit is noticed this soon after its probe disconnected, it is dated from the latter.
EXIT_FOLLOWS_CLOSE = 2.0
# A rank that fails this soon after a deadlock was last seen is taken to have died of the deadlock.
DEATH_FOLLOWS_TIMEOUT = 15.0
# A SIGKILL is put down to memory if the cgroup counted an out-of-memory kill this recently. A rank
# that the kernel kills may take this long to exit.
DEATH_FOLLOWS_KILL = 30.0
# A GPU fault counts if it came at most this long before a rank stopped working, since a rank may go
# on for a while after its GPU has failed.
XID_PRECEDES = 60.0
# If a script that starts its own ranks fails this soon after one of them, the rank is the cause. If
# it fails later, its failure is its own.
PARENT_FOLLOWS = 60.0

# ---- The pace: how fast the job advances, and which ranks slow it down.

# The two windows over which the pace is measured. Ranks that slow the job down over the whole long
# window get a note.
RECENT_PACE = 30.0
LONG_PACE = 600.0
# Shares of time are shown only once they cover this long, since a few samples would mean nothing.
SHORTEST_PACE = 5.0
# How often peers send their ranks' profiles, and the leader checks them for slow ranks.
PACE_INTERVAL = 60.0
# The time between NVML readings while the ranks train, when only the pace needs them.
NVML_WHILE_TRAINING = 3.0
# Not a duration: the fraction by which each TICK varies at random. Evenly spaced samples could all
# fall on the same part of a training step.
TICKS_VARY_BY = 0.3

# ---- Signals, and ending the ranks.

# A signal to the whole process group reaches both the guard and the supervisor, and must be told
# apart from one that is sent to only one of them. So when the guard passes a signal on, the
# supervisor waits WAIT_FOR_DIRECT_SIGNAL for its own copy. When its own comes first, it
# waits WAIT_FOR_GUARDS_SIGNAL.
WAIT_FOR_DIRECT_SIGNAL = 0.15
WAIT_FOR_GUARDS_SIGNAL = 1.0
# Slurm signals every supervisor, and the leader also passes that signal on. Two such copies that
# arrive this close together count as one signal.
SIGNAL_ECHOES = 4.0
# A wrapper may repeat a Ctrl-C that we also got. A repeat within this time is not a second Ctrl-C.
CTRL_C_IS_PASSED_ON = 0.5
# How long the ranks get to act on a second Ctrl-C before they are killed.
SECOND_CTRL_C_ACTS = 1.0
# The time from SIGTERM to SIGKILL when we end the ranks. Stalled ranks would make no use of more.
KILL_DELAY_AFTER_FAILURE = 5.0
KILL_DELAY_AFTER_STALL = 1.0
# An open checkpoint file that was modified this recently is taken to be still being saved.
JUST_WRITTEN = 3.0
# How long processes that outlive the ranks may stay idle, and how long they may compute without
# saving or sending anything. --grace replaces the first, and --stall-timeout the second.
LEFTOVERS_MAY_IDLE = 5.0
LEFTOVERS_MAY_COMPUTE = 300.0
# How long to wait for processes to exit after SIGKILL. They are usually gone by then.
KILLED_EXITS = 3.0
# How long a restart waits for killed ranks to exit. Releasing pinned memory can take far longer
# than KILLED_EXITS, and the new ranks need that memory.
MEMORY_IS_RELEASED = 60.0
# At exit after a failure, how long the reader of our output may read nothing before we give up.
SLOW_READER = 5.0
# How long a partial line is held back. Then a prompt or progress bar is shown without its newline.
LINE_COMPLETES = 0.1
# If a signal finds a rank that has been idle for this long, a report keeps the ranks' stacks.
STILL_AT_SIGNAL = 2.0
# Slurm kills the batch step, and so the leader, just after its SIGTERM. Peers wait LEADER_VANISHES
# to see whether that happens, and then ORPHANS_GATHER to link with each other for the report.
LEADER_VANISHES = 1.5
ORPHANS_GATHER = 3.0
# How long setting the job's Slurm comment may delay a requeue. Slurm may accept no comment for a
# job that has lost a node.
COMMENT_DELAYS_REQUEUE = 3.0
# The timeout for each notification, and how long our exit waits for all that are still unsent.
NOTIFICATION_TIMEOUT = 60.0
NOTIFICATIONS_AT_EXIT = 8.0
# If the job still runs this long after a signal, its owner is notified then, since a SIGKILL may
# leave no later chance.
NOTIFY_AFTER_SIGNAL = 5.0
# How often Slurm is asked whether a node that has stopped answering is down.
SLURM_ASKED_EVERY = 5.0
# The timeout for the search for a new checkpoint, which shows whether a restart is worthwhile.
CHECKPOINT_SEARCH = 3.0
# The timeout for writing a report to one folder, after which the next folder is tried. The last
# writes to the ranks' log files get as long.
REPORT_WRITTEN = 20.0

# ---- The rendezvous, and the link between supervisors.

# The timeout for a TCP connection or a DNS look-up. It is long enough for a lost SYN to be resent.
CONNECT = 1.5
# The timeout for a look-up and a connection together, when we test a rendezvous address.
DIAL = 2.0
# When a rank has waited for DIAL_AFTER in the rendezvous, we test its address to see whether it can
# be reached, and repeat that every DIAL_EVERY.
DIAL_AFTER = 2.0
DIAL_EVERY = 10.0
# The longest pause between a peer's attempts to connect to the leader.
LONGEST_REDIAL = 3.0
# How long a peer waits for each of the leader's replies while they authenticate each other.
HANDSHAKE = 5.0
# How long the leader keeps a connection that has not authenticated itself.
UNAUTHENTICATED_TIMEOUT = 10.0
# The timeout for writing the file that tells peers where to find the leader.
INVITATION_WRITTEN = 5.0
# How long supervisors usually get to link. Until then a peer does not judge its ranks alone, and a
# leader whose own ranks have ended at once still waits for its peers.
PEERS_LINK = 2.0
# Limits on agreeing on the rendezvous address: the wait for the first peer, the wait for each
# further peer, and the whole negotiation. After any of them the ranks start anyway.
FIRST_PEER_LINKS = 8.0
NEXT_PEER_LINKS = 30.0
NEGOTIATION = 120.0
# This replaces FIRST_PEER_LINKS if the address can be learned in no other way, since the ranks
# would most likely fail without it.
FIRST_PEER_NAMES_MASTER = 60.0
# How long a peer may be silent before its last sample counts as out of date, and before its ranks
# count as lost.
PEER_STALE = 2.5
PEER_LOST = 6.0
# How long data on the link may go unacknowledged before the kernel closes the connection.
LINK_DEAD = 10.0
# Once its ranks have ended, how long a supervisor waits for a link that a network failure has cut.
NETWORK_RETURNS = 120.0
# How long the leader waits for its peers' inspections.
PEERS_DESCRIBE = 5.0
# How long the leader waits for its peers to end their ranks, on top of the time that the ranks get.
PEERS_END = 10.0
# How long a supervisor waits for its last messages to be read before it closes the link.
LEADER_READS = 2.0
# How long a peer waits for the leader to write its report, on top of --grace. The peer's exit might
# make the launcher kill the leader.
LEADER_REPORTS = 15.0
# How long srun may wait for resources before it gives up (its --immediate).
SRUN_QUEUES = 4.0
# How long an srun gets to cancel its step after SIGTERM, before it is killed.
SRUN_CANCELS = 2.0
# How long to wait for srun to exit once the peers have ended their ranks.
SRUN_EXITS = 5.0
# How long srun is retried in all, since Slurm's controller may be slow or restarting.
SRUN_RETRIES = 600.0

# ---- Other programs, `status` and `doctor`.

# Timeouts for another program in general, for nvidia-smi, and for a query to the job's Python.
PROGRAM_ANSWERS = 5.0
NVIDIA_SMI_ANSWERS = 15.0
PYTHON_ANSWERS = 20.0
# Not a duration: `status --watch` pauses for a TICK plus this many times as long as its last query
# took, so that a slow query, as through Slurm, is made seldom.
WATCH_PAUSE_FACTOR = 2
# How long `status` waits for a supervisor to name its job, and then to describe its ranks.
JOB_IDENTIFIES = 0.6
JOB_DESCRIBES = 3.0
# The timeout for an scontrol command that changes the job, and for the srun step of `status`.
SLURM_COMMAND_TIMEOUT = 30.0
# Timeouts for the doctor's trials, which are small test programs: for one to start, for the time
# between two lines of its output, and for a whole trial job.
TRIAL_STARTS = 90.0
TRIAL_STEPS = 20.0
TRIAL_JOB = 120.0
# How long to wait while another supervisor tests this node's GPUs. A bad result is also cached for
# this long, unless TRIALS_ERROR_HOLDS applies.
OTHERS_TRIAL = 400.0
# A trial that ended in an error is not repeated at launch for this long.
TRIALS_ERROR_HOLDS = 86400.0

# ---- Slurm's time limit, under --requeue.

# How often Slurm is asked for the job's end time, since the limit can be changed.
TIME_LEFT_ASKED_EVERY = 30.0
# The ranks are asked to stop this long, plus --grace, before the limit.
TIME_LIMIT_MARGIN = 30.0
# The job is requeued at the latest this long before the limit, even if the ranks are still saving.
LAST_MOMENT_TO_REQUEUE = 5.0
# For this long after SIGUSR1 or SIGUSR2, we assume that the script may be saving by itself.
USER_SIGNAL_HOLDS = 900.0
# A rank that has had no checkpoint open for this long is taken to have finished saving.
SAVE_PAUSES = 0.5

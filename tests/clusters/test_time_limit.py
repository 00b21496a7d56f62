"""--requeue at the time limit of a job, on the real Slurm."""

import json

import pytest
from support.harness import wait_for

pytestmark = pytest.mark.cluster

SAVES_AT_SIGTERM = """
    import os, signal, sys, time
    def save(*_):
        time.sleep(1), print("saved", flush=True), sys.exit()
    signal.signal(signal.SIGTERM, save)
    print("up", sys.argv[1:], flush=True)
    while not sys.argv[1:]:
        sum(range(99999)), time.sleep(0.01)
"""
# With this grace and a limit of one minute, the ranks are asked to stop after half of it.
LINE = "safelaunch --requeue 1 --resume-args=--resume"
TELL = "--notify \"sh -c 'echo \\$SAFELAUNCH_EVENT \\$SAFELAUNCH_SUMMARY >> told'\""
NEAR = "--time=1 --open-mode=append"


def start_again(job, restarts=1):
    """Spare a requeued job the two minutes for which Slurm lets it wait."""

    def is_requeued():
        return (job.field("JobState"), job.field("Restarts")) == ("PENDING", str(restarts))

    wait_for(is_requeued, lambda: job, 150, every=0.5)
    # A start in the same second as the requeue would find its credential revoked.
    job.lab.run("scontrol", "update", f"job={job.id}", "StartTime=now+3")
    return job


@pytest.mark.parametrize(
    "line",
    [
        f"exec {LINE}",
        *(pytest.param(each, marks=pytest.mark.full) for each in (LINE, f"srun {LINE}")),
    ],
)
def test_the_ranks_save_and_the_job_goes_on_with_its_resume_args(sbatch, script, tmp_path, line):
    job = sbatch(f"-N2 {NEAR}", f"{line} {TELL} {script(SAVES_AT_SIGTERM)}").prints("up []", 2)
    assert "time left: " in job.lab.run("safelaunch", "status", job.id, cwd=tmp_path)
    start_again(job).ends_with(0)
    assert (job.out.count("saved"), job.out.count("up ['--resume']")) == (2, 2), job
    told = (tmp_path / "told").read_text()
    assert told == "restarted interrupted: ended by SIGTERM at Slurm's time limit\n"


@pytest.mark.full
def test_a_checkpoint_that_is_being_written_is_finished_first(sbatch, script, tmp_path):
    script("""
        import glob, time
        with open("model.ckpt", "wb", buffering=0) as file:
            while "will be requeued" not in open(glob.glob("slurm-*.out")[0]).read():
                file.write(b"x"), time.sleep(0.1)
            for _ in range(30):
                file.write(b"x"), time.sleep(0.1)
            file.write(b"end")
        time.sleep(9999)
    """)
    job = sbatch(f"-N1 {NEAR}", f"exec {LINE} train.py")
    job.prints("requeueing the job")
    assert (tmp_path / "model.ckpt").read_bytes().endswith(b"end")


@pytest.mark.parametrize(
    "when", ["up []", pytest.param("will be requeued", marks=pytest.mark.full)]
)
def test_scancel_never_requeues(lab, sbatch, script, when):
    script(SAVES_AT_SIGTERM.replace("time.sleep(1)", "time.sleep(4)"))
    line = f"exec {LINE} {TELL} --run-dir run train.py"
    job = sbatch(f"-N1 {NEAR}", line).prints(when)
    lab.run("scancel", job.id)
    job.wait()
    assert (job.field("JobState"), job.field("Restarts")) == ("CANCELLED", "0")
    assert (job.cwd / "told").read_text().startswith("ended")
    report = json.loads((job.cwd / "run/report.json").read_text())
    assert report["log_file"] == f"{job.cwd}/slurm-{job.id}.out"


@pytest.mark.full
def test_a_script_that_requeues_itself_is_left_to_do_so(sbatch, script):
    script("""
        import os, signal, sys, time
        def requeue(*_):
            while int(os.popen("squeue -ho%L").read()[-3:]) > 20:
                time.sleep(1)
            print("saved", flush=True), os.system("scontrol requeue $SLURM_JOB_ID")
        signal.signal(signal.SIGUSR1, requeue)
        print("up", flush=True)
        time.sleep(0 if sys.argv[1:] else 9999)
    """)
    job = sbatch(f"-N1 {NEAR}", "exec safelaunch --requeue 3 --resume-args=-r train.py").prints(
        "up"
    )
    job.lab.run("scancel", "--batch", "--signal=USR1", job.id)
    start_again(job).ends_with(0)
    assert job.field("Restarts") == "1" and "saved" in job.out


@pytest.mark.full
def test_the_count_of_requeues_holds(sbatch, script):
    job = sbatch(f"-N1 {NEAR}", f"exec safelaunch --requeue 1 {script(SAVES_AT_SIGTERM)}")
    start_again(job).prints("requeued as often as --requeue allows").ends_with(143)
    assert (job.field("Restarts"), job.out.count("saved")) == ("1", 2)


@pytest.mark.full
def test_a_limit_that_is_suddenly_shortened_requeues_too_and_the_log_is_kept(lab, sbatch, script):
    job = sbatch("-N1 --time=99", f"exec {LINE} {script(SAVES_AT_SIGTERM)}").prints("up []")
    lab.run("scontrol", "update", f"job={job.id}", "EndTime=now+1")
    assert "up ['--resume']" in start_again(job).ends_with(0).out
    assert "up []" in (job.cwd / f"slurm-{job.id}.out.before-requeue-1").read_text()

"""Find the ranks among the job's processes, sample them, and turn the samples into evidence.

Start with observer.py, which drives the rest. roster.py decides which processes are ranks. The
samples come from three sources: the probe, which is safelaunch's code inside each rank
(probe_source.py), the kernel (proc_source.py) and NVML (gpu_source.py). activity.py turns a rank's
samples into its state. inspection_source.py and failure_checks.py add details for a report.
"""

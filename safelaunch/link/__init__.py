"""The TCP link between a job's supervisors, over which they pool their evidence for one verdict.

A supervisor is one safelaunch process that watches ranks. The leader is the supervisor that decides
for the job, and listens on a `Hub`. Every other supervisor is a peer, and connects by an `Uplink`.
"""

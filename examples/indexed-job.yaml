# Two pods that train as one job. Each reads its place from JOB_COMPLETION_INDEX.
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None # The pods reach each other directly, on any port.
  publishNotReadyAddresses: true
  selector:
    job-name: train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 0
  template:
    spec:
      subdomain: train # This gives the first pod the name train-0.train.
      restartPolicy: Never
      containers:
        - name: train
          image: my-training-image # It has safelaunch, torch and train.py.
          command: ["safelaunch", "--nodes=2", "--master-addr=train-0.train", "--devices=auto", "train.py"]
          resources:
            limits:
              nvidia.com/gpu: 8
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: shm, emptyDir: {medium: Memory}}

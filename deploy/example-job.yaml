# Two ranks that share each epoch. Put your own image and training script in their place.
apiVersion: batch/v1
kind: Job
metadata:
  name: batchwire-trainer
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 2
  template:
    metadata:
      labels:
        app.kubernetes.io/name: batchwire
        app.kubernetes.io/component: trainer
    spec:
      restartPolicy: Never
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: trainer
          image: batchwire:latest
          imagePullPolicy: IfNotPresent
          command:
            - python
            - -c
            - |
              import sys
              import batchwire

              # The name resolves only once a replica has prepared its data.
              dataset = batchwire.Dataset(sys.argv[1], "train", timeout=1800)
              # This image has no torch. In one that does, leave out collate_fn to get tensors.
              loader = batchwire.Loader(dataset, 256, shuffle=True, collate_fn=batchwire.Arrays())
              for epoch in range(3):
                  loader.set_epoch(epoch)
                  steps = 0
                  for batch in loader:
                      steps += 1  # The training step goes here.
                  print(f"epoch {epoch}: {steps} steps")
          args: ["batchwire:50051"]
          env:
            - name: BATCHWIRE_TOKEN
              valueFrom:
                secretKeyRef:
                  name: batchwire-token
                  key: token
            - name: RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - name: WORLD_SIZE
              value: "2"
          resources:
            requests:
              cpu: "1"
              memory: 2Gi
            limits:
              memory: 2Gi
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: cache
              mountPath: /cache
      volumes:
        - name: cache
          emptyDir: {}

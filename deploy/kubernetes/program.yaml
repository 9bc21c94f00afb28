# A guarded program, to copy from. It is not part of the kustomization.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: my-program
spec:
  replicas: 3
  selector:
    matchLabels: {app.kubernetes.io/name: my-program}
  template:
    metadata:
      labels: {app.kubernetes.io/name: my-program}
    spec:
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: program
          image: my-program  # with spendfuse installed
          command: [opentelemetry-instrument, python, app.py]
          env:
            - {name: OTEL_SERVICE_NAME, value: my-program}
            - {name: SPENDFUSE_URL, value: "http://spendfuse:4380"}
            - name: SPENDFUSE_APP_TOKEN
              valueFrom:
                secretKeyRef: {name: spendfuse, key: SPENDFUSE_APP_TOKEN}
            - {name: SPENDFUSE_HOME, value: /var/lib/spendfuse}
            # `allow` puts answering above the cap while the collector is away.
            - {name: SPENDFUSE_OFFLINE, value: block}
          volumeMounts:
            - {name: spendfuse, mountPath: /var/lib/spendfuse}
      volumes:
        # The spool and the last known rules. An emptyDir outlives a container's crash but not
        # its pod; a StatefulSet's volume outlives both.
        - {name: spendfuse, emptyDir: {}}

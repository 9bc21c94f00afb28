apiVersion: apps/v1
kind: Deployment
metadata:
  name: spendfuse
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {app.kubernetes.io/name: spendfuse}
  template:
    metadata:
      labels: {app.kubernetes.io/name: spendfuse}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: spendfuse}
      containers:
        - name: collector
          image: spendfuse
          args: [serve, --host, 0.0.0.0, --rules, /etc/spendfuse/budget.yaml]
          ports:
            - {name: http, containerPort: 4380}
          # Named one by one, so that a pod that lacks one doesn't start and make up its own.
          env:
            - name: SPENDFUSE_DATABASE_URL
              valueFrom:
                secretKeyRef: {name: spendfuse, key: SPENDFUSE_DATABASE_URL}
            - name: SPENDFUSE_APP_TOKEN
              valueFrom:
                secretKeyRef: {name: spendfuse, key: SPENDFUSE_APP_TOKEN}
            - name: SPENDFUSE_READ_TOKEN
              valueFrom:
                secretKeyRef: {name: spendfuse, key: SPENDFUSE_READ_TOKEN}
            - name: SPENDFUSE_ADMIN_TOKEN
              valueFrom:
                secretKeyRef: {name: spendfuse, key: SPENDFUSE_ADMIN_TOKEN}
          # What the rules file's ${VARIABLES} stand for.
          envFrom:
            - secretRef: {name: spendfuse-receivers, optional: true}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 150  # migrations run before it answers
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 4
          lifecycle:
            preStop:
              exec: {command: [sleep, "5"]}  # until the Service has stopped sending requests here
          resources:
            requests: {cpu: 500m, memory: 256Mi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            # Not a subPath, which never sees an edit.
            - {name: rules, mountPath: /etc/spendfuse, readOnly: true}
            - {name: state, mountPath: /var/lib/spendfuse}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: rules
          configMap: {name: spendfuse-rules}
        - {name: state, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: spendfuse
spec:
  selector: {app.kubernetes.io/name: spendfuse}
  ports:
    - {name: http, port: 4380, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: spendfuse
spec:
  minAvailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: spendfuse}

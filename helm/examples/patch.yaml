# Adds the sidecar to a Deployment that you already run, on Kubernetes 1.29 or newer. Its pods are replaced.
# Set the image and the engine's URL, then: kubectl patch deployment NAME --patch-file patch.yaml
spec:
  template:
    metadata:
      labels:
        kvgauge: kvgauge  # What values/monitoring.yaml selects.
    spec:
      initContainers:
        - name: kvgauge
          image: kvgauge:0.1.0
          imagePullPolicy: IfNotPresent
          restartPolicy: Always
          args:
            - serve
            - --web.listen-address=:19840
            - --push.listen-address=127.0.0.1:19841
            # For an engine that pushes its reports, put --push.expect=engine here instead.
            - --upstream=main=http://127.0.0.1:8000/metrics
          ports:
            - {name: kvgauge, containerPort: 19840}
          # No readiness probe: one that failed would take the engine out of its Service.
          livenessProbe:
            httpGet: {path: /-/healthy, port: 19840, scheme: HTTP}
            periodSeconds: 20
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: {cpu: 20m, memory: 64Mi}
            limits: {memory: 256Mi}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            runAsGroup: 65532
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}

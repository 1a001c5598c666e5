{{- $own := dict "root" $ "role" "gateway" }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "msa.metadata" $own | nindent 2 }}
spec:
  replicas: {{ .Values.gateway.replicas }}
  progressDeadlineSeconds: {{ add .Values.lifecycle.startupSeconds 600 }}
  strategy:
    {{- if eq .Values.catalog.kind "sqlite" }}
    # Its volume can be on only one host.
    type: Recreate
    {{- else }}
    type: RollingUpdate
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
    {{- end }}
  selector:
    matchLabels:
      {{- include "msa.selector" $own | nindent 6 }}
  template:
    {{- include "msa.serverPod" $own | nindent 4 }}
---
{{ include "msa.budget" $own }}

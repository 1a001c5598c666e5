{{- range $shard := until (int .Values.memory.shards) }}
{{- $own := dict "root" $ "role" "memory" "shard" $shard }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "msa.metadata" $own | nindent 2 }}
spec:
  serviceName: {{ include "msa.name" $ }}-memory
  replicas: {{ $.Values.memory.replicas }}
  # They start together. An update still takes them one at a time.
  podManagementPolicy: Parallel
  updateStrategy: {type: RollingUpdate}
  minReadySeconds: {{ $.Values.lifecycle.minReadySeconds }}
  selector:
    matchLabels:
      {{- include "msa.selector" $own | nindent 6 }}
  template:
    {{- include "msa.pod" $own | nindent 4 }}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        {{- include "msa.claim" (dict "values" $.Values.memory "mode" "ReadWriteOnce") | nindent 8 }}
---
{{ include "msa.budget" $own }}
{{- end }}

{{- $memory := .Values.memory }}
{{- range $shard := until (int $memory.shards) }}
{{- $own := dict "root" $ "role" "memory" "shard" $shard }}
{{- $name := include "msa.objectName" $own }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "msa.metadata" $own | nindent 2 }}
spec:
  serviceName: {{ include "msa.name" $ }}-memory
  replicas: {{ $memory.replicas }}
  # They start together. An update still takes them one at a time.
  podManagementPolicy: Parallel
  updateStrategy: {type: RollingUpdate}
  selector:
    matchLabels:
      {{- include "msa.selector" $own | nindent 6 }}
  template:
    {{- include "msa.serverPod" $own | nindent 4 }}
  # This can never change. Its pods find the claims below by their names, and those can grow.
  volumeClaimTemplates:
    {{- $existing := dig "spec" "volumeClaimTemplates" list (lookup "apps/v1" "StatefulSet" $.Release.Namespace $name) }}
    - metadata: {name: data}
      spec:
        {{- if $existing }}
        {{- toYaml (first $existing).spec | nindent 8 }}
        {{- else }}
        {{- include "msa.claim" (dict "values" (merge (dict "size" "10Gi") $memory) "mode" "ReadWriteOnce") | nindent 8 }}
        {{- end }}
---
{{ include "msa.budget" $own }}
{{- range $replica := until (int $memory.replicas) }}
{{- $claim := printf "data-%s-%d" $name $replica }}
{{- $found := lookup "v1" "PersistentVolumeClaim" $.Release.Namespace $claim }}
{{- if or (not $found) (dig "metadata" "annotations" "meta.helm.sh/release-name" "" $found) }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "msa.metadata" (merge (dict "name" $claim "annotations" (dict "helm.sh/resource-policy" "keep")) $own) | nindent 2 }}
spec:
  {{- include "msa.claim" (dict "values" $memory "mode" "ReadWriteOnce") | nindent 2 }}
{{- else if ne $found.spec.resources.requests.storage $memory.size }}
{{- fail (printf "the claim %s isn't the release's, so first resize it: kubectl -n %s patch pvc %s -p '{\"spec\":{\"resources\":{\"requests\":{\"storage\":\"%s\"}}}}'" $claim $.Release.Namespace $claim $memory.size) }}
{{- end }}
{{- end }}
{{- end }}

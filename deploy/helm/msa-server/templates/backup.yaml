{{- $backup := .Values.backup }}
{{- if $backup.enabled }}
{{- $own := dict "root" $ "role" "backup" }}
{{- $key := dict "valueFrom" (dict "secretKeyRef" (dict "name" (include "msa.keySecret" $) "key" "admin-key")) }}
{{- $server := $backup.server | default (printf "%s:50051" (include "msa.name" $)) }}
{{- $variables := dict "MSA_SERVER" $server "MSA_API_KEY" $key "MSA_KEEP" $backup.keep }}
{{- $volumes := list }}
{{- with $backup.existingClaim }}
{{- $volumes = append $volumes (dict "name" "backups" "mountPath" "/backups" "persistentVolumeClaim" (dict "claimName" .)) }}
{{- end }}
{{- with .Values.tls.gatewaySecret }}
{{- $_ := set $variables "MSA_TLS" "true" }}
{{- if $backup.authorityKey }}
{{- $_ := set $variables "MSA_TLS_CA" "/tls/gateway/ca.crt" }}
{{- $secret := dict "secretName" . "items" (list (dict "key" $backup.authorityKey "path" "ca.crt")) }}
{{- $volumes = append $volumes (dict "name" "gateway-tls" "mountPath" "/tls/gateway" "readOnly" true "secret" $secret) }}
{{- end }}
{{- end }}
apiVersion: batch/v1
kind: CronJob
metadata:
  {{- include "msa.metadata" $own | nindent 2 }}
spec:
  schedule: {{ $backup.schedule | quote }}
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 2
      template:
        {{- $container := dict "name" "backup" "command" (list "msa" "backup" ($backup.destination | default "/backups")) }}
        {{- $parts := dict "container" $container "variables" $variables "volumes" $volumes "spec" (dict "restartPolicy" "Never") }}
        {{- include "msa.pod" (merge $parts (dict "values" (include "msa.values" $own | fromYaml)) $own) | nindent 8 }}
{{- end }}

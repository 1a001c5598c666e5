{{- $sqlite := eq .Values.catalog.kind "sqlite" }}
{{- /* Tools built on `helm template` run a hook at the first install too, when SQLite's volume isn't there yet. */}}
{{- if or (not $sqlite) .Release.IsUpgrade }}
{{- $own := dict "root" $ "role" "migrate" }}
{{- $events := ternary "pre-upgrade,pre-rollback" "pre-install,pre-upgrade,pre-rollback" $sqlite }}
{{- $placed := pick (include "msa.values" (dict "root" $ "role" "gateway") | fromYaml) "nodeSelector" "tolerations" }}
{{- $values := merge (include "msa.values" (dict "root" $ "role" "hooks") | fromYaml) $placed }}
{{- $variables := printf "%s\n%s" (include "msa.catalogVariables" $) (include "msa.modelVariables" $own) | fromYaml }}

{{- /* Of what the chart itself makes, it uses only what is there. */}}
{{- $claim := include "msa.modelClaim" $ }}
{{- if and .Values.model.cache.size (not (lookup "v1" "PersistentVolumeClaim" .Release.Namespace $claim)) }}
{{- $claim = "" }}
{{- end }}
{{- $volumes := list (include "msa.modelVolume" $claim | fromYaml) }}
{{- $spec := dict "restartPolicy" "Never" }}
{{- if and .Values.serviceAccount.create (not (lookup "v1" "ServiceAccount" .Release.Namespace (include "msa.serviceAccount" $))) }}
{{- $_ := set $spec "serviceAccountName" "" }}
{{- end }}
{{- if $sqlite }}
{{- $volumes = append $volumes (dict "name" "data" "mountPath" "/data" "persistentVolumeClaim" (dict "claimName" (printf "%s-catalog" (include "msa.name" $)))) }}
{{- $gateway := dict "matchLabels" (include "msa.selector" (dict "root" $ "role" "gateway") | fromYaml) }}
{{- /* Beside the gateway if there is one, because the volume is there. */}}
{{- $near := dict "weight" 100 "podAffinityTerm" (dict "topologyKey" "kubernetes.io/hostname" "labelSelector" $gateway) }}
{{- $_ := set $spec "affinity" (dict "podAffinity" (dict "preferredDuringSchedulingIgnoredDuringExecution" (list $near))) }}
{{- end }}
# Runs before anything else changes. It stops an upgrade that would remove a shard that hasn't been drained, or
# replace the model that encoded the banks.
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "msa.metadata" $own | nindent 2 }}
  annotations:
    helm.sh/hook: {{ $events }}
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 1
  template:
    {{- $container := dict "name" "migrate" "command" (list "msa" "migrate") }}
    {{- include "msa.pod" (merge (dict "values" $values "container" $container "variables" $variables "volumes" $volumes "spec" $spec) $own) | nindent 4 }}
{{- end }}
